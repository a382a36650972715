// The CPU's shortest way to set digits in float32 weights.
#pragma once

#include "core/digits.h"
#include "cpu/vectors.h"

namespace srdw::SRDW_BACKEND {

// Digits::write_quickly() on float32 weights that lie clear of every digit's boundary, as nearly all do. A rounded
// product then has the right whole part, and no rounding spoils a digit. A lane is void if its doubt is not 0.
template <int kVectors>
class ClearWeights {
  using Math = VectorMath;

 public:
  Words doubt;

  SRDW_INLINE ClearWeights(const Digits& digits, const char* data, const uint8_t* bits) {
    const Digits::Singles& single = digits.single;
    const Floats zero = Floats{} + single.zero;
    Floats largest = {}, lowest = zero + 1, highest = zero;
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      // Counting from the digit for 0 saves adding it later. `rest` is that digit plus the later ones.
      const Floats magnitude = Floats(load<Words>(data + i * sizeof(Words)) & Float32::kMagnitude);
      const Floats whole = Math::floor(Math::fused(magnitude, single.scale, -zero));
      const Floats rest = Math::fused(magnitude, single.scale, -whole);
      const Floats tens = Math::floor(Math::fused(whole, 0.1f, zero * 0.1f + 0.05f));
      steps_[i] =
          Math::fused(tens, 10, Math::fused(Math::of_bytes(bits + i * kWidth), single.one - single.zero, -whole));
      largest = Math::higher(largest, magnitude);
      lowest = Math::lower(lowest, rest), highest = Math::higher(highest, rest);
    }
    // In units, it exceeds what a result and these bounds can be rounded by. From 2^23 units on, no weight is clear.
    const Floats margin = (largest * single.scale + 32) * 0x1.01p-24f;
    doubt = ~Words((lowest > zero + margin) & (highest < zero + 1 - margin));
  }

  // Leaves the old weights in `before`.
  SRDW_INLINE void write(const Digits& digits, char* data, char* before) {
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      const Words weight = load<Words>(data + i * sizeof(Words)), magnitude = weight & Float32::kMagnitude;
      const Words marked = Words(digits.moved<Math>(Floats(magnitude), steps_[i], doubt));
      store(before + i * sizeof(Words), weight), store(data + i * sizeof(Words), marked | (weight ^ magnitude));
    }
  }

 private:
  Floats steps_[kVectors];
};

}  // namespace srdw::SRDW_BACKEND
