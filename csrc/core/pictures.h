// The tiled image mark on 8-bit pixels, for the CPU alone. A GPU runs srdw_fast/hidden/codec/tiles.py, which also
// defines the results; these agree with it up to the rounding of float32 sums.
#pragma once

#include "core/table.h"

namespace srdw {

constexpr int kRepeat = 16;       // the side of the smallest tile; every tile's side is a multiple of it
constexpr int kCell = 8;          // the side of a square that has one gain
constexpr int kFoldWindow = 256;  // the side of a square that is blurred on its own

// [count, height, width, 3]
struct Pictures {
  const uint8_t* pixels;
  int64_t count, height, width;

  SRDW_INLINE int64_t offset(int64_t picture, int64_t y) const { return (picture * height + y) * width * 3; }
  SRDW_INLINE int64_t down(int side) const { return (height + side - 1) / side; }
  SRDW_INLINE int64_t across(int side) const { return (width + side - 1) / side; }
};

// In each window and each channel that `mix` makes, the sums over the repeats of detail x weight, and of weight.
struct SumRepeats {
  Pictures pictures;
  const float* mix;    // [channels, 3]
  float calm;          // added to the detail's local power, of which the weight is the inverse
  float* sums;         // [count, windows, 2, channels, side, side]
  int channels = 3;    // from 1 to 3
  int side = kRepeat;  // divides kFoldWindow
};

// In each cell, the mean over its quarters of the variance of the channel that `mix` makes.
struct CellVariances {
  Pictures pictures;
  const float* mix;  // [3]
  float* variances;  // [count, cells down, cells across]
};

// Adds each picture's tile, times the cells' gains interpolated between their centres.
struct AddRepeats {
  Pictures pictures;
  const float* tiles;  // [count, side, side, 3]
  const float* gains;  // [count, cells down, cells across]
  uint8_t* marked;
  int side = kRepeat;
};

}  // namespace srdw
