// The four floating-point formats, handled as bit patterns.
#pragma once

#include "core/portable.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace srdw {

// srdw_fast/ops/tensors/formats.py numbers them in the same way. kBytes stands for every other dtype.
enum DType : int64_t { kBFloat16, kFloat16, kFloat32, kFloat64, kBytes };

SRDW_INLINE int item_bytes(int64_t dtype) {
  return dtype == kBytes ? 1 : dtype == kFloat64 ? 8 : dtype == kFloat32 ? 4 : 2;
}
SRDW_INLINE int mantissa_bits(int64_t dtype) {
  return dtype == kBFloat16 ? 7 : dtype == kFloat16 ? 10 : dtype == kFloat32 ? 23 : 52;
}
SRDW_INLINE int exponent_bias(int64_t dtype) { return dtype == kFloat16 ? 15 : dtype == kFloat64 ? 1023 : 127; }

// Bits is a stored weight, and Word the same pattern in a register.
template <class Stored, class Register, int kMantissaBits>
struct Layout {
  using Bits = Stored;
  using Word = Register;
  static constexpr int kMantissa = kMantissaBits;
  static constexpr Word kSign = Word(1) << (8 * sizeof(Bits) - 1);
  static constexpr Word kMagnitude = kSign - 1;
  static constexpr Word kInfinity = kMagnitude >> kMantissa << kMantissa;

  // A mapped file may place a tensor at any byte. Device memory is always aligned to its dtype.
#ifdef __CUDA_ARCH__
  typedef Stored Unaligned;
#else
  typedef Stored Unaligned __attribute__((aligned(1)));
#endif
  static SRDW_INLINE Word load(const char* data, int64_t index) { return ((const Unaligned*)data)[index]; }
  static SRDW_INLINE void store(char* data, int64_t index, Word word) { ((Unaligned*)data)[index] = Bits(word); }
};

// widen() and narrow() take and give magnitudes. narrow() rounds to nearest even, and is not given NaN.
struct Float64 : Layout<uint64_t, uint64_t, 52> {
  using Real = double;
  static constexpr DType kType = kFloat64;
  static SRDW_INLINE double widen(Word magnitude) { return reinterpret<double>(magnitude); }
  static SRDW_INLINE Word narrow(double value) { return reinterpret<Word>(value); }
};

struct Float32 : Layout<uint32_t, uint32_t, 23> {
  using Real = float;
  static constexpr DType kType = kFloat32;
  static SRDW_INLINE float widen(Word magnitude) { return reinterpret<float>(magnitude); }
  static SRDW_INLINE Word narrow(float value) { return reinterpret<Word>(value); }
};

struct BFloat16 : Layout<uint16_t, uint32_t, 7> {
  using Real = float;
  static constexpr DType kType = kBFloat16;
  static SRDW_INLINE float widen(Word magnitude) { return reinterpret<float>(magnitude << 16); }
  static SRDW_INLINE Word narrow(float value) {
    const Word bits = reinterpret<Word>(value);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

// The host forms have no branches and meet no float32 subnormals, so they vectorise and ignore flush-to-zero.
struct Float16 : Layout<uint16_t, uint32_t, 10> {
  using Real = float;
  static constexpr DType kType = kFloat16;
  static SRDW_INLINE float widen(Word magnitude) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(magnitude));
#else
    const float normal = reinterpret<float>((magnitude << 13) + (magnitude >= kInfinity ? 224u << 23 : 112u << 23));
    const float subnormal = float(int32_t(magnitude)) * 0x1p-24f;
    return magnitude < 0x400 ? subnormal : normal;
#endif
  }
  static SRDW_INLINE Word narrow(float value) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(value));
#else
    const Word bits = reinterpret<Word>(value);
    const Word normal = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    const Word subnormal = reinterpret<Word>(value + 0.5f) - reinterpret<Word>(0.5f);
    return bits < 113u << 23 ? subnormal : smaller(normal, Word(kInfinity));
#endif
  }
};

// Like widen() and narrow(), for any value.
template <class F>
SRDW_INLINE typename F::Real value_of(typename F::Word weight) {
  if constexpr (F::kType != kFloat16) return F::widen(weight);
  else return reinterpret<float>(reinterpret<uint32_t>(F::widen(weight & F::kMagnitude)) | (weight & F::kSign) << 16);
}

template <class F>
SRDW_INLINE typename F::Word pattern_of(typename F::Real value) {
  if constexpr (sizeof(typename F::Bits) > 2) {
    return F::narrow(value);
  } else {
    const uint32_t bits = reinterpret<uint32_t>(value), magnitude = bits & Float32::kMagnitude;
    const uint32_t rounded = F::narrow(reinterpret<float>(magnitude)) | (bits >> 16 & F::kSign);
    return magnitude > Float32::kInfinity ? F::kMagnitude : rounded;
  }
}

// Calls visit(F{}) with the format of a floating-point dtype.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
SRDW_INLINE void with_format(int64_t dtype, Visit visit) {
  switch (dtype) {
    case kBFloat16: return visit(BFloat16{});
    case kFloat16: return visit(Float16{});
    case kFloat32: return visit(Float32{});
    case kFloat64: return visit(Float64{});
  }
}

// The values of a coarser format as they lie in the stored format F: a float32 tensor may hold only float16 values.
template <class F>
struct Grid {
  using Word = typename F::Word;
  int shift;      // the position of the grid's lowest bit
  Word low, end;  // magnitudes in [low, end) are normal and finite in both formats

  SRDW_INLINE explicit Grid(int64_t grid) : shift(F::kMantissa - mantissa_bits(grid)) {
    const int bias = exponent_bias(F::kType), reach = smaller(bias, exponent_bias(grid));
    low = Word(bias - reach + 1) << F::kMantissa;
    end = Word(bias + reach + 1) << F::kMantissa;
  }
  SRDW_INLINE bool carries(Word weight) const { return (weight & F::kMagnitude) - low < end - low; }
};

}  // namespace srdw
