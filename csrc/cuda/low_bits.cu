#include "core/low_bits.h"

#include "cuda/carriers.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

// One warp to a tile.
__global__ void __launch_bounds__(kThreads) exchange_low_bits(Table table, ExchangeLowBits op) {
  const int64_t index = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarp;
  if (index >= table.tile_count) return;
  const Tile tile = table.tile(index);
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    Shifted<F> shifted(op.shift, tile);
    const int lowest = Grid<F>(tile.span->grid).shift;
    const int64_t offset = op.offset(tile);
    const Run run = for_each_carrier<F>(tile, op.start(tile), tile.span->setting, [&](int64_t i, int64_t ordinal) {
      op.exchange<F>(tile, shifted(F::load(tile.data, i), i), lowest, i, offset + ordinal);
    });
    if (threadIdx.x % kWarp == 0) op.runs[index] = run;
  });
}

}  // namespace

template <>
void run(const Launch& launch, const ExchangeLowBits& op) {
  start(exchange_low_bits, launch, (launch.table.tile_count + kWarps - 1) / kWarps, op);
}

}  // namespace srdw::SRDW_BACKEND
