// The statistics by which a tensor is judged fit to carry marks.
#pragma once

#include "core/table.h"

namespace srdw {

// All five cover normal, finite weights only.
struct Statistics {
  uint64_t bits_used;  // OR of the magnitudes; its sign bit is set if one has the least or the greatest exponent
  uint64_t mantissas;  // bit m is set if some mantissa starts with the five bits m
  int64_t count;
  int64_t negatives;
  int64_t exponents;  // sum of the exponent fields
};

// Statistics of at most one tile, in words narrow enough to vectorise well.
template <class F>
struct Tally {
  using Word = typename F::Word;
  static constexpr Word kBinade = Word(1) << F::kMantissa;
  Word bits_used = 0, mantissas = 0, count = 0, negatives = 0, exponents = 0;

  SRDW_INLINE void add(Word weight) {
    const Word normal = Grid<F>(F::kType).carries(weight), kept = weight & -normal, magnitude = kept & F::kMagnitude;
    const bool outermost = magnitude - 2 * kBinade >= F::kInfinity - 3 * kBinade;
    bits_used |= magnitude | (normal & outermost ? F::kSign : 0);
    mantissas |= normal << (magnitude >> (F::kMantissa - 5) & 31);
    count += normal;
    negatives += kept >> (8 * sizeof(typename F::Bits) - 1);
    exponents += magnitude >> F::kMantissa;
  }
  SRDW_INLINE void publish(Statistics* total) const {
    atomic_or(&total->bits_used, bits_used);
    atomic_or(&total->mantissas, mantissas);
    atomic_add(&total->count, count);
    atomic_add(&total->negatives, negatives);
    atomic_add(&total->exponents, exponents);
  }
};

// One zeroed row of statistics for each span.
struct Survey {
  Statistics* statistics;
};

}  // namespace srdw
