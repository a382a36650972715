// How the CPU moves weights by the fingerprint's steps.
#pragma once

#include "core/fingerprint.h"
#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {

// One pattern over one matrix.
struct Layer {
  uint64_t seed;
  int32_t weight;
  const int32_t* steps;
  int64_t columns, grid;
  bool undo;
};

// Moves `count` weights, from index `start` of the matrix. `from` and `to` are where that weight lies, and may be
// equal.
void shift(int64_t dtype, const Layer& layer, const char* from, char* to, int64_t start, int64_t count);

}  // namespace srdw::SRDW_BACKEND
