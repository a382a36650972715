// The digit mark: one decimal digit of a weight's magnitude stands for a bit (multipurpose paper, Eqs. 11-12).
#pragma once

#include "core/table.h"

namespace srdw {

struct Digits {
  double scale;      // 10^decimal. Its product with a float32 is exact in double for decimal <= 12.
  double unit;       // 1 / scale
  double zero, one;  // the digits that stand for 0 and 1

  static constexpr double kLargest = 0x1p48;  // digit() is exact below this

  static SRDW_INLINE double digit(double whole) { return whole - 10 * floor((whole + 0.5) * 0.1); }

  template <class F>
  SRDW_INLINE double scaled(typename F::Word weight) const { return double(F::widen(weight & F::kMagnitude)) * scale; }

  template <class F>
  SRDW_INLINE bool read(typename F::Word weight) const {
    const double value = scaled<F>(weight);
    return (value < kLargest) & ((digit(floor(value)) - (zero + one) / 2) * (one - zero) > 0);
  }

  // The later digits stay, unless rounding would then spoil this one: in that case they become 5000...
  template <class F>
  SRDW_INLINE typename F::Word write(typename F::Word weight, bool bit) const {
    using Real = typename F::Real;
    const double value = scaled<F>(weight), whole = floor(value), change = (bit ? one : zero) - digit(whole);
    const double kept = (value + change) * unit, centred = (whole + change + 0.5) * unit;
    const bool spoilt = floor(scaled<F>(F::narrow(Real(kept)))) != whole + change;
    return F::narrow(Real(spoilt ? centred : kept)) | (weight & F::kSign);
  }

  template <class F>
  SRDW_INLINE bool holds(typename F::Word weight, bool bit) const {
    const double value = scaled<F>(weight), whole = floor(value);
    if (!(value < kLargest)) return false;
    return floor(scaled<F>(write<F>(weight, bit))) == whole - digit(whole) + (bit ? one : zero);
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
struct CheckDigits { Digits digits; Bits bits; Found refused; };
struct EmbedDigits { Digits digits; Bits bits; };
// bits[i] receives the bit of this launch's element i.
struct ExtractDigits { Digits digits; uint8_t* bits; };

}  // namespace srdw
