// Reading the scale pattern: the energy of each cell, a run of a row's weights, and then the cells' levels in bins.
#pragma once

#include "core/fingerprint.h"

namespace srdw {

constexpr int kLongestRun = 64;

// Writes the float32 sum of squares of each `run` consecutive weights of the launch. Neighbours are added in pairs, and
// then pairs of those. `run` is a power of two up to kLongestRun, and divides every span and tile.
struct RunEnergies {
  int64_t run;
  float* energies;

  SRDW_INLINE float* of(const Table& table, const Tile& tile) const {
    return energies + (tile.first() - table.spans[0].first) / run;
  }
};

template <class F>
SRDW_INLINE float squared(typename F::Word weight) {
  const float value = float(F::widen(weight & F::kMagnitude));
  return value * value;
}

// Adds each cell's level, with its keyed sign and times `say`, to its bin. For the CPU alone.
struct BinLevels {
  const float* energies;  // [rows, across]
  int64_t rows, across;
  const uint8_t* draws;  // four bytes for each round of the bins, and then one for each cell
  int64_t say;
  int32_t* levels;   // room for [rows, across]
  int64_t* columns;  // [2, across], zeros
  int64_t* sums;
};

}  // namespace srdw
