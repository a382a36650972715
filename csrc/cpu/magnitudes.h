// Compares the magnitudes of many weights at once. Compilers do not turn a plain loop into these bit masks.
#pragma once

#include <type_traits>

#include "cpu/traverse.h"
#include "cpu/vectors.h"

namespace srdw::SRDW_BACKEND {

constexpr int kGroup = 64;

// Bit i is set if the magnitude of weight i, of kGroup, is at least `least`, which is at most F::kSign.
template <class F>
SRDW_INLINE uint64_t at_least(const char* data, typename F::Word least) {
  constexpr int kSize = sizeof(typename F::Bits);
  uint64_t mask = 0;
#if defined(__AVX512F__)
  SRDW_UNROLL
  for (int i = 0; i < kSize; ++i) {
    const __m512i weights = _mm512_loadu_si512(data + 64 * i);
    uint64_t piece;
    if constexpr (kSize == 2)
      piece = _mm512_cmpge_epu16_mask(weights & _mm512_set1_epi16(0x7FFF), _mm512_set1_epi16(least));
    else if constexpr (kSize == 4)
      piece = _mm512_cmpge_epu32_mask(weights & _mm512_set1_epi32(INT32_MAX), _mm512_set1_epi32(least));
    else piece = _mm512_cmpge_epu64_mask(weights & _mm512_set1_epi64(INT64_MAX), _mm512_set1_epi64(least));
    mask |= piece << 64 / kSize * i;
  }
  return mask;
#elif defined(__AVX2__)
  // The sign of magnitude - least says that it is less.
  const auto less = [&](int i) SRDW_LAMBDA {
    const __m256i weights = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data) + i);
    if constexpr (kSize == 2) return _mm256_sub_epi16(weights & _mm256_set1_epi16(0x7FFF), _mm256_set1_epi16(least));
    else if constexpr (kSize == 4)
      return _mm256_sub_epi32(weights & _mm256_set1_epi32(INT32_MAX), _mm256_set1_epi32(least));
    else return _mm256_sub_epi64(weights & _mm256_set1_epi64x(INT64_MAX), _mm256_set1_epi64x(least));
  };
  if constexpr (kSize == 8) {
    SRDW_UNROLL
    for (int i = 0; i < 16; ++i) mask |= uint64_t(_mm256_movemask_pd(_mm256_castsi256_pd(less(i)))) << 4 * i;
  } else {
    SRDW_UNROLL
    for (int i = 0; i < 2; ++i) {
      __m256i bytes;
      if constexpr (kSize == 2) {
        bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(less(2 * i), less(2 * i + 1)), 0xD8);
      } else {
        bytes = _mm256_packs_epi16(_mm256_packs_epi32(less(4 * i), less(4 * i + 1)),
                                   _mm256_packs_epi32(less(4 * i + 2), less(4 * i + 3)));
        bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
      }
      mask |= uint64_t(uint32_t(_mm256_movemask_epi8(bytes))) << 32 * i;
    }
  }
  return ~mask;
#else
  using Bits = typename F::Bits;
  uint8_t less[kGroup];
#pragma omp simd
  for (int i = 0; i < kGroup; ++i)
    less[i] = Bits(Bits(F::load(data, i) & F::kMagnitude) - Bits(least)) >> (8 * kSize - 1);
  SRDW_UNROLL
  for (int i = 0; i < kGroup; i += 8) {
    uint64_t eight;
    memcpy(&eight, less + i, 8);
    mask |= eight * 0x0102040810204080ull >> 56 << i;
  }
  return ~mask;
#endif
}

template <class F>
SRDW_INLINE uint64_t within(const char* data, typename F::Word low, typename F::Word end) {
  return at_least<F>(data, low) & ~at_least<F>(data, end);
}

// Calls visit(index of the first weight, mask) with mask = test(group, valid) for each group. `valid` masks off the
// padding of a last, short group.
template <class F, class Test, class Visit>
SRDW_INLINE void for_each_group(const char* data, int64_t count, Test test, Visit visit) {
  constexpr int kSize = sizeof(typename F::Bits);
  int64_t base = 0;
  for (; base + kGroup <= count; base += kGroup) {
    fetch_ahead(data + base * kSize, kGroup * kSize);
    visit(base, test(data + base * kSize, ~uint64_t(0)));
  }
  if (base == count) return;
  char padded[kGroup * kSize] = {};
  memcpy(padded, data + base * kSize, (count - base) * kSize);
  const uint64_t valid = (uint64_t(1) << (count - base)) - 1;
  visit(base, test(padded, valid) & valid);
}

// Calls hit(i), in order, for each of the rare weights that test(group, valid) picks.
template <class F, class Test, class Hit>
SRDW_INLINE void for_each_hit(const char* data, int64_t count, Test test, Hit hit) {
  for_each_group<F>(data, count, test, [&](int64_t base, uint64_t hits) SRDW_LAMBDA {
    for (; hits; hits &= hits - 1) hit(base + __builtin_ctzll(hits));
  });
}

// Calls hit(i), in order, for each weight whose magnitude is in [low, end). Returns how many lie below low.
// It suits a few hits in a hundred: they are first listed four at a time, which leaves little to mispredict.
template <class F, class Hit>
SRDW_INLINE int64_t for_each_within(const char* data, int64_t count, typename F::Word low, typename F::Word end,
                                    Hit hit) {
  constexpr int64_t kRun = 512;
  int64_t below = 0;
  const auto test = [&](const char* group, uint64_t valid) SRDW_LAMBDA {
    below += __builtin_popcountll(~at_least<F>(group, low) & valid);
    return within<F>(group, low, end);
  };
  for (int64_t from = 0; from < count; from += kRun) {
    uint16_t listed[kRun + 4], *next = listed;
    for_each_group<F>(data + from * sizeof(typename F::Bits), smaller(kRun, count - from), test,
                      [&](int64_t base, uint64_t hits) SRDW_LAMBDA {
                        volatile uint16_t* at =
                            next;  // keeps the compiler from packing the four into a vector, which is slower
                        next += __builtin_popcountll(hits);
                        do {
                          SRDW_UNROLL
                          for (int i = 0; i < 4; ++i, hits &= hits - 1)
                            *at++ = uint16_t(base + __builtin_ctzll(hits | uint64_t(1) << 63));
                        } while (hits);
                      });
    for (const uint16_t* at = listed; at < next; ++at) hit(from + *at);
  }
  return below;
}

template <class F>
SRDW_INLINE typename F::Word largest_magnitude(const char* data, int64_t count) {
  using Signed = std::make_signed_t<typename F::Bits>;  // more instruction sets have a signed maximum
  Signed largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = larger(largest, Signed(F::load(data, i) & F::kMagnitude));
  return largest;
}

// Whether every magnitude is below `end`. It reads the tile's quarters side by side, because a core fetches four
// streams from memory faster than one.
template <class F>
SRDW_INLINE bool all_below(const Tile& tile, typename F::Word end) {
  using Signed = std::make_signed_t<typename F::Bits>;
  typedef Signed Vector __attribute__((vector_size(sizeof(Words))));
  constexpr int kSize = sizeof(Signed), kStreams = 4;
  const int64_t quarter = tile.count * kSize / (kStreams * sizeof(Vector)) * sizeof(Vector);
  Vector largest = {};
  for (int64_t at = 0; at < quarter; at += sizeof(Vector)) {
    SRDW_UNROLL
    for (int stream = 0; stream < kStreams; ++stream)
      largest = larger(largest, load<Vector>(tile.data + stream * quarter + at) & Signed(F::kMagnitude));
  }
  const int64_t done = kStreams * quarter;
  return !any(Words(largest >= Signed(end))) && largest_magnitude<F>(tile.data + done, tile.count - done / kSize) < end;
}

}  // namespace srdw::SRDW_BACKEND
