// Makes a marked copy from the original in one pass: each tile is shifted, patched, hashed and tagged in the cache.
#pragma once

#include "core/hash_blocks.h"
#include "core/shift.h"

namespace srdw {

constexpr int kTagBits = 64;

// The spans are the memory to fill, each from its Origin. That may be the same memory, but no other span's.
struct Press {
  Shift shift;
  Patches<int8_t> moves;    // what to add to exponents
  Patches<uint8_t> frames;  // lowest bits
  // The seal's, for each of its blocks, which the tiles then are. A run of under kTagBits carriers gets no tag.
  const Run* runs;  // null if nothing is tagged
  const uint64_t* pads;
  uint64_t copy_id;
  HashBlocks hash;  // without its arrays

  SRDW_INLINE int64_t block(const Tile& tile) const {
    return shift.origin(tile.owner).block + tile.start / tile.span->tile_size;
  }
  SRDW_INLINE bool is_tagged(const Tile& tile) const { return runs && runs[block(tile)].count == kTagBits; }

  // Applies one kind of patch to a shifted tile, or every so many of them. The kinds must be taken in order.
  static constexpr int kKinds = 3;
  template <class F>
  SRDW_INLINE void patch(const Tile& tile, int kind, int worker = 0, int workers = 1) const {
    using Word = typename F::Word;
    const Origin& origin = shift.origin(tile.owner);
    const int64_t first = origin.position + origin.start + tile.start, stop = first + tile.count;
    const int lowest = Grid<F>(tile.span->grid).shift;
    const auto apply = [&](const auto patches, auto change) {
      for (int64_t at = patches.from(first) + worker; at < patches.count && patches.positions[at] < stop;
           at += workers) {
        const int64_t i = patches.positions[at] - first;
        F::store(tile.data, i, change(F::load(tile.data, i), Word(patches.values[at])));
      }
    };
    if (kind == 0) apply(shift.kept, [](Word, Word kept) { return kept; });
    if (kind == 1) apply(moves, [](Word weight, Word move) { return weight + (move << F::kMantissa); });
    if (kind == 2) apply(frames, [&](Word weight, Word bit) { return with_bit(weight, lowest, uint32_t(bit)); });
  }

  // The word t for which t x a + b is the copy's id plus the block's pad, where the digest starts with b and a.
  SRDW_INLINE uint64_t tag(const Tile& tile, const uint32_t* digest) const {
    const uint64_t b = uint64_t(digest[1]) << 32 | digest[0], a = uint64_t(digest[3]) << 32 | digest[2] | 1;
    uint64_t inverse = a;  // right to 3 bits; each of Newton's steps doubles that
    for (int step = 0; step < 5; ++step) inverse *= 2 - a * inverse;
    return (pads[block(tile)] + copy_id - b) * inverse;
  }
};

// Each byte of a tag is written from its top bit down.
SRDW_INLINE uint32_t tag_bit(uint64_t tag, int64_t ordinal) { return tag >> (ordinal ^ 7) & 1; }

}  // namespace srdw
