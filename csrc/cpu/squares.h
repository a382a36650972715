// Transposing a square of words in registers.
#pragma once

#include "cpu/vectors.h"

namespace srdw::SRDW_BACKEND {

// Transposes kWidth x kWidth words: first each square of 4 x 4, then the squares. Each shuffle is one quick
// instruction.
template <int... i>
SRDW_INLINE void transpose(Words (&rows)[kWidth], std::integer_sequence<int, i...>) {
  SRDW_UNROLL
  for (int row = 0; row < kWidth; row += 4) {
    Words* square = rows + row;
    Words pairs[4];
    SRDW_UNROLL
    for (int r = 0; r < 4; r += 2) {
      pairs[r] = SRDW_SHUFFLE(Words, square[r], square[r + 1], (i / 4 * 4 + i % 4 / 2 + i % 2 * kWidth)...);
      pairs[r + 1] = SRDW_SHUFFLE(Words, square[r], square[r + 1], (i / 4 * 4 + i % 4 / 2 + i % 2 * kWidth + 2)...);
    }
    SRDW_UNROLL
    for (int r = 0; r < 2; ++r) {
      square[2 * r] = SRDW_SHUFFLE(Words, pairs[r], pairs[r + 2], (i / 4 * 4 + i % 2 + i % 4 / 2 * kWidth)...);
      square[2 * r + 1] = SRDW_SHUFFLE(Words, pairs[r], pairs[r + 2], (i / 4 * 4 + i % 2 + i % 4 / 2 * kWidth + 2)...);
    }
  }
  SRDW_UNROLL
  for (int step = 4; step < kWidth; step *= 2) {
    SRDW_UNROLL
    for (int pair = 0; pair < kWidth / 2; ++pair) {
      const int row = pair / step * 2 * step + pair % step;
      const Words a = rows[row], b = rows[row + step];
      rows[row] = SRDW_SHUFFLE(Words, a, b, (i / 4 * 8 + i % 4)...);
      rows[row + step] = SRDW_SHUFFLE(Words, a, b, (i / 4 * 8 + i % 4 + 4)...);
    }
  }
}

}  // namespace srdw::SRDW_BACKEND
