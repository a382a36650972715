// What lets one source serve the host and the device.
//
// The CPU kernels are compiled once per instruction set. Every function in core/ is therefore forced inline: a shared
// out-of-line copy could carry AVX-512 instructions into the baseline build. For the same reason, kernels use no
// containers or algorithms from the standard library.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define SRDW_INLINE __host__ __device__ __forceinline__
#else
#define SRDW_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define SRDW_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define SRDW_UNROLL
#else
#define SRDW_UNROLL _Pragma("GCC unroll 32")
#endif

namespace srdw {

template <class To, class From>
SRDW_INLINE To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
SRDW_INLINE T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SRDW_INLINE T larger(T a, T b) {
  return a < b ? b : a;
}

#if defined(__CUDA_ARCH__) || defined(__FP_FAST_FMA)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

// a * b + c, fused where that is quicker. Only for uses whose outcome cannot depend on the difference.
SRDW_INLINE double multiply_add(double a, double b, double c) { return kHasFma ? fma(a, b, c) : a * b + c; }

SRDW_INLINE float square_root(float value) { return sqrtf(value); }
SRDW_INLINE double square_root(double value) { return sqrt(value); }

// Returns the value before the addition.
SRDW_INLINE int64_t atomic_add(int64_t* at, int64_t amount) {
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<unsigned long long*>(at), static_cast<unsigned long long>(amount));
#else
  return __atomic_fetch_add(at, amount, __ATOMIC_RELAXED);
#endif
}

SRDW_INLINE void atomic_or(uint64_t* at, uint64_t bits) {
#ifdef __CUDA_ARCH__
  atomicOr(reinterpret_cast<unsigned long long*>(at), static_cast<unsigned long long>(bits));
#else
  __atomic_fetch_or(at, bits, __ATOMIC_RELAXED);
#endif
}

// SplitMix64's finaliser. It spreads a secret seed; it is not what keeps the seed secret.
SRDW_INLINE uint64_t spread(uint64_t seed, uint64_t index) {
  uint64_t z = seed + (index + 1) * 0x9E3779B97F4A7C15ull;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}

}  // namespace srdw
