#include "core/low_bits.h"

#include "cuda/traverse.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

// One warp to a tile. A ballot gives each carrier its ordinal.
__global__ void __launch_bounds__(kThreads) exchange_low_bits(Table table, ExchangeLowBits op) {
  const int64_t index = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarp;
  if (index >= table.tile_count) return;
  const Tile tile = table.tile(index);
  const int lane = threadIdx.x % kWarp;
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    const Grid<F> grid(tile.span->grid);
    const int64_t start = op.start(tile), wanted = tile.span->setting;
    int64_t stop = start, count = 0;
    for (int64_t base = start; base < tile.count && count < wanted; base += 2 * kWarp) {
      const int64_t i = base + 2 * lane;
      const bool carries = i < tile.count && grid.carries(F::load(tile.data, i));
      const unsigned carriers = __ballot_sync(kAllLanes, carries);
      const int64_t ordinal = count + __popc(carriers & ((1u << lane) - 1));
      if (carries && ordinal < wanted) op.exchange(tile, grid, i, ordinal), stop = i + 1;
      count += __popc(carriers);
    }
    stop = fold(stop, Max{});
    if (lane == 0) op.runs[index] = {start, stop, smaller(count, wanted)};
  });
}

}  // namespace

template <>
void run(const Launch& launch, const ExchangeLowBits& op) {
  start(exchange_low_bits, launch, (launch.table.tile_count + kWarps - 1) / kWarps, op);
}

}  // namespace srdw::SRDW_BACKEND
