// The digit mark: one decimal digit of a weight's magnitude stands for a bit (multipurpose paper, Eqs. 11-12).
#pragma once

#include "core/table.h"

namespace srdw {

struct Digits {
  double scale;      // 10^decimal. Its product with a float32 is exact in double for decimal <= 12.
  double unit;       // 1 / scale
  double zero, one;  // the digits that stand for 0 and 1

  static constexpr double kLargest = 0x1p48;  // digit() is exact below this

  // floor(), for values from 0 to 2^52. A GPU adds much faster than it rounds.
  static SRDW_INLINE double truncated(double value) {
#if defined(__CUDA_ARCH__)
    return __dadd_rd(value, 0x1p52) - 0x1p52;
#elif defined(__SSE2__) && !defined(__SSE4_1__)
    const double nearest = value + 0x1p52 - 0x1p52;
    return nearest - (nearest > value ? 1.0 : 0.0);
#else
    return floor(value);
#endif
  }
  static SRDW_INLINE double tens(double whole) { return truncated(multiply_add(whole, 0.1, 0.05)); }
  static SRDW_INLINE double digit(double whole) { return multiply_add(tens(whole), -10.0, whole); }

  template <class F>
  SRDW_INLINE double scaled(typename F::Word weight) const {
    return double(F::widen(weight & F::kMagnitude)) * scale;
  }

  template <class F>
  SRDW_INLINE uint32_t read(typename F::Word weight) const {
    const double value = scaled<F>(weight), side = (digit(truncated(value)) - (zero + one) / 2) * (zero - one) + 0.25;
    return uint32_t(reinterpret<uint64_t>(value < kLargest ? side : 0.0) >> 63);  // SSE2 cannot narrow a comparison
  }

  // read() in float32, which has twice the lanes. It is exact for magnitudes below quick_limit().
  template <class F>
  SRDW_INLINE uint32_t read_quickly(typename F::Word weight) const {
    const float magnitude = float(F::widen(weight & F::kMagnitude)), rounded = floorf(magnitude * float(scale));
    const float whole = rounded - (fmaf(magnitude, float(scale), -rounded) < 0 ? 1.0f : 0.0f);
    const float digit = fmaf(floorf(fmaf(whole, 0.1f, 0.05f)), -10.0f, whole);
    return fmaf(digit, float(one - zero), float((zero + one) / 2 * (zero - one))) > 0;
  }

  template <class F>
  SRDW_INLINE typename F::Word quick_limit() const {
    return kHasFma && F::kType != kFloat64 && scale <= 1e10 ? F::narrow(typename F::Real(0x1p19 * unit)) : 0;
  }

  // The later digits stay, unless rounding would then spoil this one: in that case they become 5000...
  template <class F>
  SRDW_INLINE typename F::Word write(typename F::Word weight, bool bit) const {
    using Real = typename F::Real;
    const double value = scaled<F>(weight), whole = truncated(value);
    const double target = multiply_add(tens(whole), 10.0, bit ? one : zero);
    const double kept = (value + (target - whole)) * unit, centred = (target + 0.5) * unit;
    const bool spoilt = truncated(scaled<F>(F::narrow(Real(kept)))) != target;
    return F::narrow(Real(spoilt ? centred : kept)) | (weight & F::kSign);
  }

  template <class F>
  SRDW_INLINE bool holds(typename F::Word weight, bool bit) const {
    const double value = scaled<F>(weight), whole = truncated(value);
    if (!(value < kLargest)) return false;
    return truncated(scaled<F>(write<F>(weight, bit))) == whole - digit(whole) + (bit ? one : zero);
  }

  // Every magnitude below this pattern holds any digit, because the format's spacing there is under half a unit.
  template <class F>
  SRDW_INLINE typename F::Word safe() const {
    if (F::kType == kFloat16 && unit < 0x1p-23) return 0;
    const double units = smaller(double(uint64_t(1) << (F::kMantissa - 1)), kLargest / 2) - 10;
    return F::narrow(typename F::Real(units * unit));
  }
};

// Element i takes bits[i % period]. The array runs on past the period by one tile, so a tile reads it in one piece.
struct Bits {
  const uint8_t* bits;
  int64_t period;

  SRDW_INLINE const uint8_t* of(const Tile& tile) const { return bits + tile.first() % period; }
};

// Changes nothing. Lists the index of each element that cannot hold its digit.
struct CheckDigits {
  Digits digits;
  Bits bits;
  Found refused;
};
// Does nothing unless *refused is 0, so that it can be queued behind the check without a wait.
struct EmbedDigits {
  Digits digits;
  Bits bits;
  const int64_t* refused;
};
// bits[i] receives the bit of this launch's element i.
struct ExtractDigits {
  Digits digits;
  uint8_t* bits;
};

}  // namespace srdw
