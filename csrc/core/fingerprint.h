// The fingerprint: a keyed sign and bin for each weight of a matrix. docs/reference/formats.md defines it.
#pragma once

#include "core/table.h"

namespace srdw {

constexpr int kBins = 1536;
// Column c belongs to lane c % kLanes. A lane sums its columns in order and the lanes are then folded by halves, so
// that a CUDA warp and vectors of any width round alike.
constexpr int kLanes = 32;
constexpr int kStretch = 32 * kLanes;   // the columns served by one sign word per lane
constexpr int kSteps = kBins + kLanes;  // kernels are given the bins' steps, and then the first ones again
constexpr uint32_t kDitherStride = 0x9E3779B9u;

// A row's bins are consecutive from a keyed start, which lets vectors add to them without a scatter.
struct RowPattern {
  uint32_t low, high;

  SRDW_INLINE RowPattern(uint64_t seed, int64_t row) {
    const uint64_t both = spread(seed, row);
    low = uint32_t(both), high = uint32_t(both >> 32);
  }
  SRDW_INLINE int first_bin() const { return int(uint64_t(high) * kBins >> 32); }
  SRDW_INLINE int bin(uint32_t column) const { return (first_bin() + column % kBins) % kBins; }

  // The signs of one lane's 32 columns in a stretch, from the top bit down. A set bit means minus.
  template <class Lane>  // uint32_t, or a vector of them
  SRDW_INLINE Lane signs(int64_t stretch, Lane lane) const {
    Lane x = (low + (uint32_t(stretch) * kLanes + lane) * 0x9E3779B9u) ^ high;
    x = (x ^ x >> 16) * 0x7FEB352Du;
    x = (x ^ x >> 15) * 0x846CA68Bu;
    return x ^ x >> 16;
  }
  // The same from that column on.
  SRDW_INLINE uint32_t signs_from(uint32_t column) const {
    return signs(column / kStretch, column % kLanes) << column / kLanes % 32;
  }
  SRDW_INLINE uint32_t dither(uint32_t column) const { return low + column * kDitherStride; }
};

SRDW_INLINE int32_t with_sign(int32_t value, uint32_t signs) { return int32_t(signs) < 0 ? -value : value; }

SRDW_INLINE int next_bin(int bin) { return bin + kLanes >= kBins ? bin + kLanes - kBins : bin + kLanes; }

// Magnitudes in [2^-50, 2^40) are read, and the rest as 0: sums of squares then neither overflow nor turn subnormal.
constexpr uint32_t kLeastReadable = 77u << 23, kReadableRange = 90u << 23;

template <class Pattern>  // of a float32 magnitude, or a vector of them
SRDW_INLINE auto is_readable(Pattern magnitude) {
  return magnitude - kLeastReadable < kReadableRange;
}

template <class F>
SRDW_INLINE float readable(typename F::Word weight) {
  const float magnitude = float(F::widen(weight & F::kMagnitude));
  return is_readable(reinterpret<uint32_t>(magnitude)) ? magnitude : 0.0f;
}

// Turns a magnitude into a whole number: centred, and with the row's RMS worth `weight`.
struct RowScale {
  float scale, centre;

  RowScale() = default;
  // A row without a negative weight is a mask or a table of scales, and reads as nothing.
  SRDW_INLINE RowScale(float sum, float squares, bool negative, int64_t columns, int64_t weight) {
    scale = negative && squares > 0 ? float(weight) / sqrtf(squares / float(columns)) : 0.0f;
    centre = sum / float(columns) * scale;
  }
  SRDW_INLINE int32_t operator()(float magnitude) const { return int32_t(magnitude * scale - centre); }
  SRDW_INLINE int64_t mass(int64_t columns) const { return int64_t(centre * float(columns)); }
};

// Moves a weight's bit pattern by `amount` / 2^23 of a binade. On a grid too coarse for that, the dither rounds the
// amount up for just the right share of the weights. The rounding does not depend on the weight, so it can be undone.
template <class F>
struct Mover {
  using Word = typename F::Word;
  Grid<F> grid;
  int dropped, raised;
  Word undo;

  SRDW_INLINE Mover(int64_t grid_type, bool undoing)
      : grid(grid_type),
        dropped(larger(23 - mantissa_bits(grid_type), 0)),
        raised(F::kMantissa - 23 + dropped),
        undo(-Word(undoing)) {}

  SRDW_INLINE Word operator()(Word weight, int32_t amount, uint32_t dither) const {
    const Word change = Word((amount + int32_t(dither >> 1 >> (31 - dropped))) >> dropped) << raised;
    return grid.carries(weight) ? weight + ((change ^ undo) - undo) : weight;
  }
};

// Adds each bin's signed sum to sums[bin], and each span's scaled magnitudes to masses[span]. Span::setting is the
// weight of a row's RMS.
struct ReadFingerprint {
  int64_t* sums;
  int64_t* masses;
};

// Moves each weight by its sign x steps[bin] x Span::setting. The caller puts back those that FindEdges lists.
// Tiles need not be whole rows.
struct ShiftFingerprint {
  const int32_t* steps;
  bool undo;
};

}  // namespace srdw
