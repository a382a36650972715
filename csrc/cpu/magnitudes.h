// Compares the magnitudes of many weights at once. Compilers do not turn a plain loop into these bit masks.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {

constexpr int kGroup = 64;

// Bit i is set if the magnitude of weight i, of kGroup, is at least `least`, which is at most F::kSign.
template <class F>
SRDW_INLINE uint64_t at_least(const char* data, typename F::Word least) {
  constexpr int kSize = sizeof(typename F::Bits);
  uint64_t mask = 0;
#if defined(__AVX512F__)
  SRDW_UNROLL for (int i = 0; i < kSize; ++i) {
    const __m512i weights = _mm512_loadu_si512(data + 64 * i);
    uint64_t part;
    if constexpr (kSize == 2) part = _mm512_cmpge_epu16_mask(weights & _mm512_set1_epi16(0x7FFF), _mm512_set1_epi16(least));
    else if constexpr (kSize == 4) part = _mm512_cmpge_epu32_mask(weights & _mm512_set1_epi32(INT32_MAX), _mm512_set1_epi32(least));
    else part = _mm512_cmpge_epu64_mask(weights & _mm512_set1_epi64(INT64_MAX), _mm512_set1_epi64(least));
    mask |= part << 64 / kSize * i;
  }
  return mask;
#elif defined(__AVX2__)
  // The sign of magnitude - least says that it is less.
  const auto less = [&](int i) SRDW_LAMBDA {
    const __m256i weights = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data) + i);
    if constexpr (kSize == 2) return _mm256_sub_epi16(weights & _mm256_set1_epi16(0x7FFF), _mm256_set1_epi16(least));
    else if constexpr (kSize == 4) return _mm256_sub_epi32(weights & _mm256_set1_epi32(INT32_MAX), _mm256_set1_epi32(least));
    else return _mm256_sub_epi64(weights & _mm256_set1_epi64x(INT64_MAX), _mm256_set1_epi64x(least));
  };
  if constexpr (kSize == 8) {
    SRDW_UNROLL for (int i = 0; i < 16; ++i) mask |= uint64_t(_mm256_movemask_pd(_mm256_castsi256_pd(less(i)))) << 4 * i;
  } else {
    SRDW_UNROLL for (int i = 0; i < 2; ++i) {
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
  for (int i = 0; i < kGroup; ++i) less[i] = Bits(Bits(F::load(data, i) & F::kMagnitude) - Bits(least)) >> (8 * kSize - 1);
  SRDW_UNROLL for (int i = 0; i < kGroup; i += 8) {
    uint64_t eight;
    memcpy(&eight, less + i, 8);
    mask |= eight * 0x0102040810204080ull >> 56 << i;
  }
  return ~mask;
#endif
}

// Calls hit(i), in order, for each weight whose magnitude is in [low, end). Returns how many lie below low.
template <class F, class Hit>
SRDW_INLINE int64_t for_each_within(const char* data, int64_t count, typename F::Word low, typename F::Word end, Hit hit) {
  constexpr int kSize = sizeof(typename F::Bits);
  int64_t below = 0, base = 0;
  for (; base + kGroup <= count; base += kGroup) {
    fetch_ahead(data + base * kSize, kGroup * kSize);
    const uint64_t reached = at_least<F>(data + base * kSize, low);
    below += __builtin_popcountll(~reached);
    for (uint64_t hits = reached & ~at_least<F>(data + base * kSize, end); hits; hits &= hits - 1)
      hit(base + __builtin_ctzll(hits));
  }
  for (; base < count; ++base) {
    const typename F::Word magnitude = F::load(data, base) & F::kMagnitude;
    below += magnitude < low;
    if (magnitude - low < end - low) hit(base);
  }
  return below;
}

}  // namespace srdw::SRDW_BACKEND
