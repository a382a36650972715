// A copy's weights as a function of the original's, so that a kernel can read a copy that is not in memory.
#pragma once

#include "core/fingerprint.h"

namespace srdw {

// A value for each of some weights. Positions increase, and count across the whole model.
template <class Value>
struct Patches {
  const int64_t* positions;
  const Value* values;
  int64_t count;

  // The place of the first at or after that position.
  SRDW_INLINE int64_t from(int64_t position) const {
    int64_t low = 0;
    for (int64_t high = count; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (positions[middle] < position) low = middle + 1;
      else high = middle;
    }
    return low;
  }
};

// The original tensor behind a span. srdw_fast/ops/shifts.py builds these.
struct Origin {
  const char* data;
  int64_t position;  // of its first element
  int64_t columns;
  int64_t reach;  // no weight's bit pattern moves further
  int64_t start;  // the index of the span's first element in it
  int64_t block;  // the number of the span's first tile among the seal's blocks

  struct Slot {
    uint64_t seed;
    int64_t weight;  // 0 if the tensor has no part in that pattern
  };
  SRDW_INLINE Slot slot(int64_t layer) const { return reinterpret_cast<const Slot*>(this + 1)[layer]; }
};

// Each layer moves the weights as ShiftFingerprint would, and then the `kept` ones get their given bit patterns.
struct Shift {
  const char* origins;  // for each span an Origin and a Slot for each layer; null if the weights are as they lie
  int64_t layers;
  const int32_t* steps;  // kSteps for each layer
  Patches<uint64_t> kept;

  SRDW_INLINE const Origin& origin(int64_t owner) const {
    return *reinterpret_cast<const Origin*>(origins + owner * (sizeof(Origin) + layers * sizeof(Origin::Slot)));
  }
};

// Single weights of a copy, for a tile of the original.
template <class F>
class Shifted {
 public:
  using Word = typename F::Word;

  SRDW_INLINE Shifted(const Shift& shift, const Tile& tile)
      : shift_(shift),
        origin_(shift.origins ? &shift.origin(tile.owner) : nullptr),
        move_(tile.span->grid, false),
        start_(tile.start),
        first_(origin_ ? origin_->position + tile.start : tile.first()) {
    const int64_t from = shift.kept.from(first_);
    shift_.kept = {shift.kept.positions + from, shift.kept.values + from, shift.kept.from(first_ + tile.count) - from};
  }

  SRDW_INLINE int64_t position(int64_t element) const { return first_ + element; }
  SRDW_INLINE Word reach() const { return origin_ ? Word(smaller<uint64_t>(origin_->reach, F::kMagnitude)) : 0; }

  // `weight` is the original's at that element of the tile.
  SRDW_INLINE Word operator()(Word weight, int64_t element) {
    const int64_t at = shift_.kept.from(position(element));
    if (at < shift_.kept.count && shift_.kept.positions[at] == position(element)) return Word(shift_.kept.values[at]);
    if (!shift_.layers) return weight;
    const int64_t index = start_ + element;
    if (uint64_t(index - row_ * origin_->columns) >= uint64_t(origin_->columns)) row_ = index / origin_->columns;
    const uint32_t column = uint32_t(index - row_ * origin_->columns);
    for (int64_t layer = 0; layer < shift_.layers; ++layer) {
      const Origin::Slot slot = origin_->slot(layer);
      const RowPattern pattern(slot.seed, row_);
      const int32_t amount = shift_.steps[layer * kSteps + pattern.bin(column)] * int32_t(slot.weight);
      weight = move_(weight, with_sign(amount, pattern.signs_from(column)), pattern.dither(column));
    }
    return typename F::Bits(weight);
  }

 private:
  Shift shift_;
  const Origin* origin_;
  Mover<F> move_;
  int64_t start_, first_, row_ = 0;
};

}  // namespace srdw
