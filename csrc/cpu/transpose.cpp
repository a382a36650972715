#include "core/transpose.h"

#include "cpu/squares.h"
#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {
namespace {

constexpr int kBand = 32;  // rows, so that each visit to a column's values fills whole cache lines

template <class F>
void transpose_band(const Transpose op, int64_t top, int64_t bottom) {
  constexpr int kSize = sizeof(typename F::Bits);
  for (int64_t column = 0; column < op.count; column += kWidth) {
    for (int64_t row = top; row < bottom; row += kWidth) {
      const char* from = op.data + row * op.pitch + column * kSize;
      float* to = op.values + column * op.height + row;
      if (row + kWidth > bottom || column + kWidth > op.count) {
        for (int64_t down = 0; down < smaller<int64_t>(kWidth, bottom - row); ++down)
          for (int64_t along = 0; along < smaller<int64_t>(kWidth, op.count - column); ++along)
            to[along * op.height + down] = float(value_of<F>(F::load(from + down * op.pitch, along)));
        continue;
      }
      Words square[kWidth];
      SRDW_UNROLL
      for (int i = 0; i < kWidth; ++i) square[i] = Words(load_floats<F>(from + i * op.pitch));
      transpose(square, std::make_integer_sequence<int, kWidth>());
      SRDW_UNROLL
      for (int i = 0; i < kWidth; ++i) store(to + i * op.height, square[i]);
    }
  }
}

}  // namespace

template <>
void run(const Launch& launch, const Transpose& op) {
  in_parallel(sized(launch, op.height * op.count, 1 << 19), (op.height + kBand - 1) / kBand, 1,
              [&](int64_t band, int64_t) {
                with_format(op.dtype, [&](auto format) {
                  transpose_band<decltype(format)>(op, band * kBand, smaller(op.height, (band + 1) * kBand));
                });
              });
}

}  // namespace srdw::SRDW_BACKEND
