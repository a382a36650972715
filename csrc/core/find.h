// Searches for the few weights that the fingerprint must spare and the record can use.
#pragma once

#include "core/shift.h"

namespace srdw {

// Lists the weights that a move of Span::setting (a difference of bit patterns) could carry off the grid's normal
// range.
struct FindEdges {
  Found found;
};

template <class F>
struct Edges {
  using Word = typename F::Word;
  Grid<F> grid;
  Word low, end;  // magnitudes in [low, end) are far from both edges

  SRDW_INLINE explicit Edges(const Span& span) : grid(span.grid) {
    const Word reach = Word(smaller<uint64_t>(span.setting, (grid.end - grid.low) / 2));
    low = grid.low + reach, end = grid.end - reach;
  }
  SRDW_INLINE bool near(Word weight) const {
    return grid.carries(weight) & ((weight & F::kMagnitude) - low >= end - low);
  }
};

// Lists position x kWindow + depth for each weight whose exponent lies in its row's window, once it is shifted.
struct FindFaint {
  Found found;
  Shift shift;
};

constexpr int kWindow = 32;

// The kWindow exponents below a row's top: Span::setting, but at least four below the row's largest exponent. Weights
// may move anywhere inside the window without moving it.
template <class F>
struct Window {
  using Word = typename F::Word;
  uint32_t highest, width;

  // Whether the row's other weights cannot change the window, given this exponent among them.
  static SRDW_INLINE bool is_settled(const Span& span, int exponent) { return exponent - 4 >= span.setting; }

  // The larger of that exponent and this weight's.
  static SRDW_INLINE int raised(int exponent, Shifted<F>& shifted, Word weight, int64_t element) {
    if (int(((weight & F::kMagnitude) + shifted.reach()) >> F::kMantissa) <= exponent) return exponent;
    return larger(exponent, int((shifted(weight, element) & F::kMagnitude) >> F::kMantissa));
  }

  SRDW_INLINE Window(const Span& span, int largest) {
    const int top = smaller(int(span.setting), largest - 4);
    highest = top - 1;
    width = top - kWindow >= int(Grid<F>(span.grid).low >> F::kMantissa) ? kWindow : 0;
  }
  SRDW_INLINE uint32_t depth(Word weight) const { return highest - uint32_t((weight & F::kMagnitude) >> F::kMantissa); }
  SRDW_INLINE bool holds(Word weight) const { return depth(weight) < width; }
  // The magnitudes that are within reach of it, if it has any width.
  SRDW_INLINE Word low(Word reach) const { return larger(Word(highest + 1 - kWindow) << F::kMantissa, reach) - reach; }
  SRDW_INLINE Word end(Word reach) const {
    return smaller((Word(highest + 1) << F::kMantissa) + reach, Word(F::kSign));
  }
};

}  // namespace srdw
