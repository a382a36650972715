// How a warp finds the seal's carriers in a tile. A ballot gives each its ordinal.
#pragma once

#include "core/low_bits.h"
#include "cuda/traverse.cuh"

namespace srdw::SRDW_BACKEND {

// Calls visit(element, ordinal) on the first `wanted` carriers from `start` on, and returns their run to every lane.
template <class F, class Visit>
__device__ __forceinline__ Run for_each_carrier(const Tile& tile, int64_t start, int64_t wanted, Visit visit) {
  const Grid<F> grid(tile.span->grid);
  const int lane = threadIdx.x % kWarp;
  int64_t stop = start, count = 0;
  for (int64_t base = start; base < tile.count && count < wanted; base += 2 * kWarp) {
    const int64_t i = base + 2 * lane;
    const bool carries = i < tile.count && grid.carries(F::load(tile.data, i));
    const unsigned carriers = __ballot_sync(kAllLanes, carries);
    const int64_t ordinal = count + __popc(carriers & ((1u << lane) - 1));
    if (carries && ordinal < wanted) visit(i, ordinal), stop = i + 1;
    count += __popc(carriers);
  }
  return {start, fold(stop, Max{}), smaller(count, wanted)};
}

}  // namespace srdw::SRDW_BACKEND
