// The widest vectors of the instruction set being compiled, for loops that compilers vectorise badly by themselves.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <utility>

#include "core/formats.h"

namespace srdw::SRDW_BACKEND {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

typedef uint32_t Words __attribute__((vector_size(4 * kWidth)));
typedef int32_t Integers __attribute__((vector_size(4 * kWidth)));
typedef float Floats __attribute__((vector_size(4 * kWidth)));

#ifdef __clang__
#define SRDW_SHUFFLE(Type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SRDW_SHUFFLE(Type, a, b, ...) __builtin_shuffle(a, b, Type{__VA_ARGS__})
#endif

template <class Vector>
SRDW_INLINE Vector load(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
SRDW_INLINE void store(void* to, Vector vector) {
  memcpy(to, &vector, sizeof vector);
}

// Each lane's number.
SRDW_INLINE Words lane_numbers() {
  constexpr uint32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Words>(numbers);
}

// kWidth weights, rounded to float32.
template <class F>
SRDW_INLINE Floats load_floats(const char* data) {
  if constexpr (F::kType == kFloat32) return load<Floats>(data);
#if defined(__AVX512F__)
  // The forms with a mask spare GCC 12 a false warning.
  if constexpr (F::kType == kBFloat16)
    return Floats(Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, load<__m256i>(data))) << 16);
  if constexpr (F::kType == kFloat16) return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(data));
  if constexpr (F::kType == kFloat64)
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_maskz_cvtpd_ps(0xFF, load<__m512d>(data))),
                              _mm512_maskz_cvtpd_ps(0xFF, load<__m512d>(data + 64)), 1);
#elif defined(__AVX2__)
  if constexpr (F::kType == kBFloat16) return Floats(Words(_mm256_cvtepu16_epi32(load<__m128i>(data))) << 16);
  if constexpr (F::kType == kFloat16) return _mm256_cvtph_ps(load<__m128i>(data));
  if constexpr (F::kType == kFloat64)
    return _mm256_set_m128(_mm256_cvtpd_ps(load<__m256d>(data + 32)), _mm256_cvtpd_ps(load<__m256d>(data)));
#else
  typedef uint16_t Narrow __attribute__((vector_size(2 * kWidth)));
  if constexpr (F::kType == kBFloat16) return Floats(__builtin_convertvector(load<Narrow>(data), Words) << 16);
  float values[kWidth];
#pragma omp simd
  for (int i = 0; i < kWidth; ++i) values[i] = float(value_of<F>(F::load(data, i)));
  return load<Floats>(values);
#endif
}

// Arithmetic that C++ has no operators for.
struct VectorMath {
  static SRDW_INLINE Floats fused(Floats a, float b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, _mm512_set1_ps(b), c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, _mm256_set1_ps(b), c);
#else
    for (int i = 0; i < kWidth; ++i) a[i] = fmaf(a[i], b, c[i]);
    return a;
#endif
  }
  static SRDW_INLINE Floats floor(Floats a) {
#if defined(__AVX512F__)
    return _mm512_maskz_roundscale_ps(0xFFFF, a, _MM_FROUND_FLOOR);
#elif defined(__AVX2__)
    return _mm256_floor_ps(a);
#else
    for (int i = 0; i < kWidth; ++i) a[i] = floorf(a[i]);
    return a;
#endif
  }
  static SRDW_INLINE Floats of_bytes(const uint8_t* bytes) {
#if defined(__AVX512F__)
    return __builtin_convertvector(Integers(_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(bytes))), Floats);
#elif defined(__AVX2__)
    return __builtin_convertvector(Integers(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes))), Floats);
#else
    return Floats{float(bytes[0]), float(bytes[1]), float(bytes[2]), float(bytes[3])};
#endif
  }
  // These compare bit patterns, which more of a core's units can do. Two negative numbers come out the wrong way round.
  static SRDW_INLINE Floats lower(Floats a, Floats b) { return Floats(smaller(Integers(a), Integers(b))); }
  static SRDW_INLINE Floats higher(Floats a, Floats b) { return Floats(larger(Integers(a), Integers(b))); }
};

// Negates the lanes whose sign has its top bit set.
SRDW_INLINE Words with_signs(Words values, Words signs) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Words(_mm256_sign_epi32(__m256i(values), __m256i(signs | 1)));
#else
  return Integers(signs) < 0 ? -values : values;
#endif
}

SRDW_INLINE bool any(Words lanes) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(lanes), __m512i(lanes));
#elif defined(__AVX2__)
  return !_mm256_testz_si256(__m256i(lanes), __m256i(lanes));
#else
  return lanes[0] | lanes[1] | lanes[2] | lanes[3];
#endif
}

#ifdef __AVX2__
// Eight weights from each four bytes of 4-bit codes: the code's level x step + offset.
SRDW_INLINE void look_up_nibbles(const uint8_t* codes, bool high_first, const float* levels, float step, float offset,
                                 int64_t count, float* out) {
  const __m256 lower = load<__m256>(levels) * step + offset, upper = load<__m256>(levels + 8) * step + offset;
  const __m256i shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28) ^ _mm256_set1_epi32(4 * high_first);
  for (int64_t at = 0; at < count; at += 8) {
    const __m256i own = _mm256_srlv_epi32(_mm256_set1_epi32(load<int32_t>(codes + at / 2)), shifts);
    store(out + at, _mm256_blendv_ps(_mm256_permutevar8x32_ps(lower, own), _mm256_permutevar8x32_ps(upper, own),
                                     _mm256_castsi256_ps(_mm256_slli_epi32(own, 28))));
  }
}
#endif

// Joins the upper half of the lanes to the lower half, again and again. Join must be commutative.
template <int kHalf = kWidth / 2, class Vector, class Join, int... i>
SRDW_INLINE auto fold(Vector lanes, Join join, std::integer_sequence<int, i...> all) {
  lanes = join(lanes, Vector(SRDW_SHUFFLE(Words, Words(lanes), Words(lanes), (i ^ kHalf)...)));
  if constexpr (kHalf == 1) return lanes[0];
  else return fold<kHalf / 2>(lanes, join, all);
}

template <class Vector, class Join>
SRDW_INLINE auto fold(Vector lanes, Join join) {
  return fold(lanes, join, std::make_integer_sequence<int, kWidth>());
}

}  // namespace srdw::SRDW_BACKEND
