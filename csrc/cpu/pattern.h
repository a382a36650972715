// How the CPU walks a row of the fingerprint's pattern.
#pragma once

#include "core/fingerprint.h"
#include "cpu/vectors.h"

namespace srdw::SRDW_BACKEND {

constexpr int kVectors = kLanes / kWidth;

// Calls visit(column, bin, signs) on each kLanes columns from `begin`, a multiple of that, which start below `end`.
// Bins run up to kLanes past kBins and then mean bin - kBins.
template <class Visit>
SRDW_INLINE void for_each_run(const RowPattern pattern, int64_t begin, int64_t end, Visit visit) {
  int bin = begin ? pattern.bin(uint32_t(begin)) : pattern.first_bin();
  for (int64_t column = begin; column < end;) {
    const int64_t stretch = column / kStretch, stop = smaller(end, (stretch + 1) * kStretch);
    Words signs[kVectors];
    SRDW_UNROLL
    for (int v = 0; v < kVectors; ++v)
      signs[v] = pattern.signs(stretch, lane_numbers() + v * kWidth) << uint32_t(column) / kLanes % 32;
    for (; column < stop; column += kLanes, bin = next_bin(bin)) {
      visit(column, bin, signs);
      SRDW_UNROLL
      for (int v = 0; v < kVectors; ++v) signs[v] += signs[v];
    }
  }
}

// A row in runs of kLanes columns. A last, short run is a copy, padded with zeros.
template <class F>
struct Row {
  static constexpr int kSize = sizeof(typename F::Bits);
  char* data;
  int64_t columns, whole;
  char* tail;

  SRDW_INLINE Row(char* start, int64_t length, char (&spare)[kLanes * 8])
      : data(start), columns(length), whole(length / kLanes * kLanes), tail(spare) {
    if (whole < columns) memcpy(tail, data + whole * kSize, (columns - whole) * kSize);
  }
  SRDW_INLINE char* run(int64_t column) const { return column < whole ? data + column * kSize : tail; }
};

}  // namespace srdw::SRDW_BACKEND
