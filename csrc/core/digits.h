// The digit mark: one decimal digit of a weight's magnitude stands for a bit (multipurpose paper, Eqs. 11-12).
#pragma once

#include "core/table.h"

namespace srdw {

// What Digits::moved() needs of a type. Of two numbers that it orders, at most one is negative.
struct ScalarMath {
  static SRDW_INLINE float fused(float a, float b, float c) { return fmaf(a, b, c); }
  static SRDW_INLINE float lower(float a, float b) { return smaller(a, b); }
  static SRDW_INLINE float higher(float a, float b) { return larger(a, b); }
};

struct Digits {
  double scale;      // 10^decimal. Its product with a float32 is exact in double for decimal <= 12.
  double unit;       // 1 / scale
  double zero, one;  // the digits that stand for 0 and 1

  // The host works these out, so that the quick methods below need no float64, which most GPUs are slow at.
  struct Singles {
    float scale, zero, one;
    float unit, unit_rest;  // their sum is the unit, to 48 bits
    float head, tail;       // so is theirs, to 44; the head is short, and its product with a digit is exact
    float limit;            // the quick methods serve magnitudes below this; past 10^10, the scale is no float32
  } single = singles();

  static constexpr double kLargest = 0x1p48;  // digit() is exact below this

  SRDW_INLINE Singles singles() const {
    const float whole = float(unit), head = reinterpret<float>(reinterpret<uint32_t>(whole) & ~15u);
    const float limit = scale <= 1e10 ? 0x1p22f * whole : 0;
    return {float(scale), float(zero), float(one), whole, float(unit - whole), head, float(unit - head), limit};
  }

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

  // Every magnitude below this pattern holds any digit, because the format's spacing there is under half a unit.
  template <class F>
  SRDW_INLINE typename F::Word safe() const {
    if constexpr (F::kType == kFloat64) return F::narrow((kLargest / 2 - 10) * unit);
    else if (F::kType == kFloat16 && single.unit < 0x1p-23f) return 0;
    else return F::narrow(float((1 << (F::kMantissa - 1)) - 10) * single.unit);
  }

  // The quick methods give the same results in float32, for magnitudes below this pattern. A fused multiply-add rounds
  // only once, so the sign of its result is exact.
  template <class F>
  SRDW_INLINE typename F::Word quick_limit() const {
    if constexpr (kHasFma && F::kType != kFloat64) return F::narrow(single.limit);
    else return 0;
  }

  SRDW_INLINE float quick_whole(float magnitude) const {
    const float rounded = floorf(magnitude * single.scale);
    return rounded + floorf(fmaf(magnitude, single.scale, -rounded));
  }
  static SRDW_INLINE float quick_tens(float whole) { return floorf(fmaf(whole, 0.1f, 0.05f)); }

  SRDW_INLINE float quick_target(float whole, uint8_t bit) const {
    return fmaf(quick_tens(whole), 10.0f, fmaf(float(bit), single.one - single.zero, single.zero));
  }

  // Whether the magnitude's whole units are `target`.
  SRDW_INLINE bool shows(float magnitude, float target) const {
    const float above = fmaf(magnitude, single.scale, -target), beyond = fmaf(magnitude, single.scale, -1 - target);
    return (reinterpret<int32_t>(above) ^ reinterpret<int32_t>(beyond)) < 0;
  }

  // The float32 nearest to magnitude + steps x unit. The sum is split exactly into a float32 and a rest. If a slightly
  // larger or smaller rest would round otherwise, float64's own errors could decide, and `doubt` becomes nonzero.
  // Real is a float, or a vector of them.
  template <class Math, class Real, class Word>
  SRDW_INLINE Real moved(Real magnitude, Real steps, Word& doubt) const {
    const Real change = steps * single.head, sum = magnitude + change;
    const Real lost = Math::lower(magnitude, change) - (sum - Math::higher(magnitude, change));
    const Real rest = Math::fused(steps, single.tail, lost), nearest = Math::fused(rest, 1 - 0x1p-21f, sum);
    doubt |= reinterpret<Word>(nearest) ^ reinterpret<Word>(Math::fused(rest, 1 + 0x1p-21f, sum));
    return nearest;
  }

  template <class F>
  SRDW_INLINE uint32_t read_quickly(typename F::Word weight) const {
    const float whole = quick_whole(float(F::widen(weight & F::kMagnitude)));
    const float digit = fmaf(quick_tens(whole), -10.0f, whole), gap = single.one - single.zero;
    return fmaf(digit, gap, (single.zero + single.one) / -2 * gap) > 0;
  }

  // The result is void if `doubt` becomes nonzero.
  template <class F>
  SRDW_INLINE typename F::Word write_quickly(typename F::Word weight, uint8_t bit, uint32_t& doubt) const {
    const float magnitude = float(F::widen(weight & F::kMagnitude)), whole = quick_whole(magnitude);
    const float target = quick_target(whole, bit), middle = target + 0.5f;
    const auto kept = F::narrow(moved<ScalarMath>(magnitude, target - whole, doubt));
    const auto centred = F::narrow(fmaf(middle, single.unit, middle * single.unit_rest));
    return (shows(float(F::widen(kept)), target) ? kept : centred) | (weight & F::kSign);
  }

  // write(), by the quick method wherever that is sure.
  template <class F>
  SRDW_INLINE typename F::Word marked(typename F::Word weight, bool bit) const {
    uint32_t doubt = (weight & F::kMagnitude) >= quick_limit<F>();
    const auto quick = doubt ? weight : write_quickly<F>(weight, bit, doubt);
    return doubt ? write<F>(weight, bit) : quick;
  }

  template <class F>
  SRDW_INLINE bool holds(typename F::Word weight, bool bit) const {
    if ((weight & F::kMagnitude) < quick_limit<F>()) {
      const float target = quick_target(quick_whole(float(F::widen(weight & F::kMagnitude))), bit);
      return shows(float(F::widen(marked<F>(weight, bit) & F::kMagnitude)), target);
    }
    const double value = scaled<F>(weight), whole = truncated(value);
    if (!(value < kLargest)) return false;
    return truncated(scaled<F>(write<F>(weight, bit))) == whole - digit(whole) + (bit ? one : zero);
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
