// How a warp walks a row of the fingerprint's pattern.
#pragma once

#include "core/fingerprint.h"
#include "cuda/traverse.cuh"

namespace srdw::SRDW_BACKEND {

static_assert(kLanes == kWarp);

// Calls visit(weight, column, bin, signs) on this lane's columns of a row.
template <class F, class Visit>
__device__ __forceinline__ void for_each_column(const char* row, const RowPattern pattern, int64_t columns,
                                                Visit visit) {
  const int lane = threadIdx.x % kWarp;
  int bin = (pattern.first_bin() + lane) % kBins;
  for (int64_t stretch = 0; stretch * kStretch < columns; ++stretch) {
    uint32_t signs = pattern.signs(stretch, uint32_t(lane));
    for_own_columns<F>(row, stretch * kStretch, smaller(columns, (stretch + 1) * kStretch),
                       [&](auto weight, int64_t column) {
                         visit(weight, column, bin, signs);
                         bin = next_bin(bin), signs <<= 1;
                       });
  }
}

}  // namespace srdw::SRDW_BACKEND
