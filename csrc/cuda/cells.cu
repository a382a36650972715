#include "core/cells.h"

#include "cuda/traverse.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

// A warp takes kLongestRun weights at a time, two neighbours to each lane.
__global__ void __launch_bounds__(kThreads) run_energies(Table table, RunEnergies op) {
  static_assert(kLongestRun == 2 * kWarp);
  const Tile tile = table.tile(blockIdx.x);
  float* const energies = op.of(table, tile);
  const int run = int(op.run), count = int(tile.count);
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    for (int base = threadIdx.x / kWarp * kLongestRun; base < count; base += 2 * kThreads) {
      const int at = base + 2 * (threadIdx.x % kWarp);
      float sum = at < count ? squared<F>(F::load(tile.data, at)) : 0;
      const float next = at + 1 < count ? squared<F>(F::load(tile.data, at + 1)) : 0;
      if (run > 1) sum += next;
      else if (at + 1 < count) energies[at + 1] = next;
      for (int step = 1; 2 * step < run; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
      if (at < count && !(at & (run - 1))) energies[at / run] = sum;
    }
  });
}

}  // namespace

template <>
void run(const Launch& launch, const RunEnergies& op) {
  start(run_energies, launch, launch.table.tile_count, op);
}

}  // namespace srdw::SRDW_BACKEND
