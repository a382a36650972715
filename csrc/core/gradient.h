// How a function of a matrix changes with each of the fingerprint's steps: its gradient, summed into the bins.
#pragma once

#include "core/fingerprint.h"

namespace srdw {

constexpr uint32_t kBinade = 0xFF800000u;  // a float32's sign and exponent
constexpr uint32_t kTermLimit = (127u + 24) << 23;

// A step moves a bit pattern, so a weight changes in proportion to its power of two. Terms of 2^24 or more, and those
// that are not numbers, count as 0.
template <class Real, class Pattern>  // float and uint32_t, or vectors of them
SRDW_INLINE Real gradient_term(Pattern weight, Real gradient, float scale) {
  const Pattern term = reinterpret<Pattern>(reinterpret<Real>(weight & kBinade) * gradient * scale);
  return reinterpret<Real>((term & Float32::kMagnitude) < kTermLimit ? term : Pattern{});
}

// Adds each weight's sign x its term, cut to a whole number, to sums[bin]. The table has one span. A tile's sums wrap
// at 32 bits, alike on every device.
struct BinGradient {
  const float* gradient;
  const float* scale;  // one factor, which stays on the device so that nothing waits for it
  int64_t* sums;
};

}  // namespace srdw
