// BLAKE3 on a vector of independent inputs: each lane hashes one chunk or one parent node.
#pragma once

#include "core/hash_blocks.h"
#include "cpu/squares.h"
#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {

// One compression has only four independent chains of instructions, too few for a core that issues four a cycle with
// a latency of two. Two vectors side by side fill it. AVX2 does better with one, whose state all but fits its
// registers.
constexpr int kSides = kWidth == 8 ? 1 : 2;
constexpr int kInputs = kSides * kWidth;

struct Wide {
  Words side[kSides];

  template <class Make>
  static SRDW_INLINE Wide of(Make make) {
    Wide wide;
    SRDW_UNROLL
    for (int s = 0; s < kSides; ++s) wide.side[s] = make(s);
    return wide;
  }
  SRDW_INLINE Wide operator+(const Wide& other) const {
    return of([&](int s) SRDW_LAMBDA { return side[s] + other.side[s]; });
  }
  SRDW_INLINE Wide operator+(uint32_t word) const {
    return of([&](int s) SRDW_LAMBDA { return side[s] + word; });
  }
  SRDW_INLINE Wide operator^(const Wide& other) const {
    return of([&](int s) SRDW_LAMBDA { return side[s] ^ other.side[s]; });
  }
};

struct Rotate {
  static constexpr int kTogether = kWidth == 16 ? 4 : 1;

  template <int kBy>
  static SRDW_INLINE Wide right(const Wide& wide) {
    return Wide::of([&](int s) SRDW_LAMBDA { return RotateByShifts::right<kBy>(wide.side[s]); });
  }
};

#if defined(__AVX2__) && !defined(__AVX512F__)
// AVX2 has no rotation, but a byte shuffle is one instruction. These turn each word right by 16 bits and by 8.
constexpr Words kByteTurns[2] = {
    {0x01000302, 0x05040706, 0x09080B0A, 0x0D0C0F0E, 0x01000302, 0x05040706, 0x09080B0A, 0x0D0C0F0E},
    {0x00030201, 0x04070605, 0x080B0A09, 0x0C0F0E0D, 0x00030201, 0x04070605, 0x080B0A09, 0x0C0F0E0D}};

// compress() prefers this to the general mix(). Sixteen registers cannot hold the state and a temporary, and compilers
// then spill words that the next instruction waits for. The assembly fixes an order in which one word can always wait.
template <class, int kTurn>
SRDW_INLINE void mix(Wide (&s)[16], const Wide (&message)[16], const int* order) {
  SRDW_UNROLL
  for (int step = 0; step < 8; ++step) {
    const int half = step / 4, i = step % 4;
    Words &a = *s[i].side, &b = *s[4 + (i + kTurn) % 4].side;
    Words &c = *s[8 + (i + 2 * kTurn) % 4].side, &d = *s[12 + (i + 3 * kTurn) % 4].side;
    asm volatile("vpaddd %3, %0, %0; vpaddd %2, %0, %0; vpxor %0, %1, %1; vpshufb %4, %1, %1"
                 : "+&x"(a), "+&x"(d)
                 : "x"(b), "m"(message[order[2 * i + half]]), "m"(kByteTurns[half]));
    c += d;
    b = half ? RotateByShifts::right<7>(b ^ c) : RotateByShifts::right<12>(b ^ c);
    asm volatile("" : "+x"(b));
  }
}
#endif

// Collects inputs and hashes them whenever every lane has one.
class Lanes {
 public:
  Lanes(const HashBlocks& op, uint32_t flags, uint32_t first_flags, uint32_t last_flags)
      : op_(op), flags_(op.flags | flags), first_flags_(first_flags), last_flags_(last_flags) {}

  // Room for the next input, if it must be padded or edited first.
  char* scratch() { return scratch_[count_]; }

  // `data` is readable, and zero, from `bytes` up to the next multiple of 64. `ahead` is fetched into the cache.
  void add(const char* data, const char* ahead, uint32_t bytes, uint32_t counter, bool root, uint32_t* chain) {
    data_[count_] = data, ahead_[count_] = ahead, chains_[count_] = chain;
    bytes_[count_] = bytes, counters_[count_] = counter, ends_[count_] = last_flags_ | (root ? kRoot : 0u);
    if (++count_ == kInputs) flush();
  }

  void flush() {
    if (!count_) return;
    uint32_t shortest = kChunkBytes, longest = 0;
    for (int lane = 0; lane < kInputs; ++lane) {
      if (lane >= count_) data_[lane] = data_[0], ahead_[lane] = ahead_[0], bytes_[lane] = bytes_[0];
      shortest = smaller(shortest, bytes_[lane]), longest = larger(longest, bytes_[lane]);
    }
    Wide chain[8];
    for (int i = 0; i < 8; ++i) chain[i] = Wide{} + op_.key[i];
    if (shortest == longest) absorb<false>(chain, longest);
    else absorb<true>(chain, longest);
    for (int s = 0; s < kSides; ++s) {
      for (int piece = 0; piece < 8; piece += kWidth) {
        Words rows[kWidth];
        SRDW_UNROLL
        for (int i = 0; i < kWidth; ++i) rows[i] = chain[(piece + i) % 8].side[s];
        transpose(rows, std::make_integer_sequence<int, kWidth>());
        for (int lane = 0; lane < smaller(kWidth, count_ - s * kWidth); ++lane)
          memcpy(chains_[s * kWidth + lane] + piece, rows + lane, 4 * smaller(kWidth, 8));
      }
    }
    count_ = 0;
  }

 private:
  template <bool kRagged>
  SRDW_INLINE void absorb(Wide (&chain)[8], uint32_t longest) {
    const Wide counters = load<Wide>(counters_), bytes = load<Wide>(bytes_), ends = load<Wide>(ends_);
    for (uint32_t at = 0; at < longest; at += 64) {
      Wide message[16], next[8], lengths, flags;
      SRDW_UNROLL
      for (int s = 0; s < kSides; ++s) {
        SRDW_UNROLL
        for (int piece = 0; piece < 16; piece += kWidth) {
          Words rows[kWidth];
          SRDW_UNROLL
          for (int i = 0; i < kWidth; ++i) {
            const int lane = s * kWidth + i;
            rows[i] = load<Words>(data_[lane] + (kRagged && at >= bytes_[lane] ? 0 : at) + 4 * piece);
          }
          transpose(rows, std::make_integer_sequence<int, kWidth>());
          SRDW_UNROLL
          for (int i = 0; i < kWidth; ++i) message[piece + i].side[s] = rows[i];
        }
        const auto last = bytes.side[s] <= at + 64;
        flags.side[s] = (last ? ends.side[s] : Words{}) | flags_ | (at ? 0 : first_flags_);
        lengths.side[s] = last ? bytes.side[s] - at : Words{} + 64;
      }
      // The lanes' next inputs, each from start to end, so that memory is read in order.
      const size_t line = at / 64 * kInputs;
      SRDW_UNROLL
      for (int i = 0; i < kInputs; ++i) __builtin_prefetch(ahead_[line / 16 + i / 16] + line % 16 * 64 + i % 16 * 64);
      SRDW_UNROLL
      for (int i = 0; i < 8; ++i) next[i] = chain[i];
      asm("" : "+m"(message));  // keeps the message in memory, and the registers for the state
      compress<Rotate>(next, message, counters, lengths, flags);
      SRDW_UNROLL
      for (int i = 0; i < 8; ++i)
        chain[i] = Wide::of([&](int s) SRDW_LAMBDA {
          return !kRagged ? next[i].side[s] : bytes.side[s] > at ? next[i].side[s] : chain[i].side[s];
        });
    }
  }

  const HashBlocks& op_;
  const uint32_t flags_, first_flags_, last_flags_;
  int count_ = 0;
  uint32_t bytes_[kInputs] = {}, counters_[kInputs] = {}, ends_[kInputs] = {};
  const char* data_[kInputs];
  const char* ahead_[kInputs];
  uint32_t* chains_[kInputs];
  alignas(64) char scratch_[kInputs][kChunkBytes];
};

}  // namespace srdw::SRDW_BACKEND
