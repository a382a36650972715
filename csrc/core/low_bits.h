// The seal's carriers: the lowest bit of every second normal, finite weight, from a keyed place in a tile onward.
#pragma once

#include "core/shift.h"

namespace srdw {

// Where a tile's carriers lie, in elements from its start, and how many there are.
struct Run {
  int64_t start, stop, count;
};

template <class Word>
SRDW_INLINE Word with_bit(Word weight, int place, uint32_t bit) {
  return (weight & ~(Word(1) << place)) | Word(bit) << place;
}

// Reads up to Span::setting bits from each tile, one to a byte, and optionally replaces them. A span's tiles use
// consecutive pieces of the two arrays, from Span::offset.
struct ExchangeLowBits {
  int64_t parity;           // even or odd elements
  const uint8_t* incoming;  // may be null; a byte above 1 leaves its carrier alone
  uint8_t* outgoing;
  Run* runs;
  Shift shift;  // under which the bits are read, if none come in; it must not change which weights are carriers

  SRDW_INLINE int64_t start(const Tile& tile) const {
    return 2 * int64_t(spread(tile.span->seed, tile.start) % uint64_t(tile.count / 8 + 1)) + parity;
  }
  SRDW_INLINE int64_t offset(const Tile& tile) const {
    return tile.span->offset + tile.start / tile.span->tile_size * tile.span->setting;
  }
  // `weight` is that element as the shift leaves it, and `lowest` the place of its grid's lowest bit.
  template <class F>
  SRDW_INLINE void exchange(const Tile& tile, typename F::Word weight, int lowest, int64_t element, int64_t at) const {
    outgoing[at] = uint8_t(weight >> lowest & 1);
    if (incoming && incoming[at] <= 1) F::store(tile.data, element, with_bit(weight, lowest, incoming[at]));
  }
};

SRDW_INLINE bool touches(const Run& run, const Span& span, int64_t at, int64_t bytes) {
  const int size = item_bytes(span.dtype);
  return run.start * size < at + bytes && at < run.stop * size;
}

// Zeroes the run's carrier bits in `copy`, which holds `bytes` bytes of the tile from byte `at`.
SRDW_INLINE void clear_low_bits(const Run& run, const Span& span, char* copy, int64_t at, int64_t bytes) {
  with_format(span.dtype, [&](auto format) {
    using F = decltype(format);
    using Bits = typename F::Bits;
    const Grid<F> grid(span.grid);
    const int64_t first = at / sizeof(Bits), stop = smaller<int64_t>(run.stop, (at + bytes) / sizeof(Bits));
    for (int64_t i = larger(run.start, first + ((run.start ^ first) & 1)); i < stop; i += 2) {
      Bits weight;
      memcpy(&weight, copy + (i - first) * sizeof(Bits), sizeof(Bits));
      if (grid.carries(weight)) weight &= ~(Bits(1) << grid.shift);
      memcpy(copy + (i - first) * sizeof(Bits), &weight, sizeof(Bits));
    }
  });
}

}  // namespace srdw
