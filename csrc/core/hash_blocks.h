// BLAKE3's compression function, for one word or for a vector of independent words.
#pragma once

#include "core/low_bits.h"

namespace srdw {

constexpr int kChunkBytes = 1024;
enum : uint32_t { kChunkStart = 1, kChunkEnd = 2, kParent = 4, kRoot = 8, kKeyed = 16 };

// Writes the standard 32-byte BLAKE3 digest of each tile.
struct HashBlocks {
  uint32_t key[8];     // the initial vector for a plain hash
  uint32_t flags;      // kKeyed or 0
  const Run* cleared;  // may be null; each tile is hashed as if this run's carrier bits were 0
  uint32_t* digests;
  int64_t longest;    // bytes in the longest tile
  int64_t ahead = 0;  // on the CPU, bytes from each chunk to what is fetched meanwhile; 0 for the next chunks
};

SRDW_INLINE constexpr uint32_t initial_word(int i) {
  constexpr uint32_t words[8] = {0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A,
                                 0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19};
  return words[i];
}

SRDW_INLINE int64_t chunks_in(int64_t bytes) { return (bytes + kChunkBytes - 1) / kChunkBytes; }

// The mixing function on the state's four columns (kTurn 0) or diagonals (1). A back end supplies the one primitive,
// Rotate::right<n>(word), and Rotate::kTogether: how many of the four its registers can take step by step together.
template <class Rotate, int kTurn, class Word>
SRDW_INLINE void mix(Word (&s)[16], const Word (&message)[16], const int* order) {
  constexpr int b[4] = {4 + kTurn, 5 + kTurn, 6 + kTurn, 7 - 3 * kTurn};
  constexpr int c[4] = {8 + 2 * kTurn, 9 + 2 * kTurn, 10 - 2 * kTurn, 11 - 2 * kTurn};
  constexpr int d[4] = {12 + 3 * kTurn, 13 - kTurn, 14 - kTurn, 15 - kTurn};
  SRDW_UNROLL
  for (int from = 0; from < 4; from += Rotate::kTogether) {
    const int to = from + Rotate::kTogether;
    SRDW_UNROLL
    for (int half = 0; half < 2; ++half) {
      SRDW_UNROLL
      for (int i = from; i < to; ++i) s[i] = s[i] + message[order[2 * i + half]] + s[b[i]];
      SRDW_UNROLL
      for (int i = from; i < to; ++i)
        s[d[i]] = half ? Rotate::template right<8>(s[d[i]] ^ s[i]) : Rotate::template right<16>(s[d[i]] ^ s[i]);
      SRDW_UNROLL
      for (int i = from; i < to; ++i) s[c[i]] = s[c[i]] + s[d[i]];
      SRDW_UNROLL
      for (int i = from; i < to; ++i)
        s[b[i]] = half ? Rotate::template right<7>(s[b[i]] ^ s[c[i]]) : Rotate::template right<12>(s[b[i]] ^ s[c[i]]);
    }
  }
}

// Replaces the chaining value. The counter's high word is 0: a block is far below 4 TiB.
template <class Rotate, class Word>
SRDW_INLINE void compress(Word (&chain)[8], const Word (&message)[16], const Word& counter, const Word& length,
                          const Word& flags) {
  constexpr int permutation[16] = {2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8};
  int order[16];
  Word s[16];
  SRDW_UNROLL
  for (int i = 0; i < 16; ++i) order[i] = i;
  SRDW_UNROLL
  for (int i = 0; i < 8; ++i) s[i] = chain[i];
  SRDW_UNROLL
  for (int i = 0; i < 4; ++i) s[8 + i] = Word{} + initial_word(i);
  s[12] = counter, s[13] = Word{}, s[14] = length, s[15] = flags;
  SRDW_UNROLL
  for (int round = 0; round < 7; ++round) {
    mix<Rotate, 0>(s, message, order), mix<Rotate, 1>(s, message, order + 8);
    int next[16];
    SRDW_UNROLL
    for (int i = 0; i < 16; ++i) next[i] = order[permutation[i]];
    SRDW_UNROLL
    for (int i = 0; i < 16; ++i) order[i] = next[i];
  }
  SRDW_UNROLL
  for (int i = 0; i < 8; ++i) chain[i] = s[i] ^ s[8 + i];
}

struct RotateByShifts {
  static constexpr int kTogether = 1;

  template <int kBy, class Word>
  static SRDW_INLINE Word right(Word word) {
    return word >> kBy | word << (32 - kBy);
  }
};

// Joins the equal subtrees of a block that is too long to hash in one piece, left to right.
struct SubtreeStack {
  uint32_t chains[32][8];
  int height;

  // Takes subtree number `index`. After the last one, the block's digest is in chains[0].
  SRDW_INLINE void push(const HashBlocks& op, const uint32_t* subtree, int64_t index, bool last) {
    if (index == 0) height = 0;
    for (int i = 0; i < 8; ++i) chains[height][i] = subtree[i];
    ++height;
    for (int64_t done = index + 1; height > 1 && (last || done % 2 == 0); done /= 2, --height) {
      uint32_t chain[8], message[16];
      SRDW_UNROLL
      for (int i = 0; i < 8; ++i)
        chain[i] = op.key[i], message[i] = chains[height - 2][i], message[8 + i] = chains[height - 1][i];
      compress<RotateByShifts>(chain, message, 0u, 64u, op.flags | kParent | (last && height == 2 ? kRoot : 0u));
      SRDW_UNROLL
      for (int i = 0; i < 8; ++i) chains[height - 2][i] = chain[i];
    }
  }
};

}  // namespace srdw
