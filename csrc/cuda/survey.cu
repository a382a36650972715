#include "core/survey.h"

#include "cuda/traverse.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

__global__ void __launch_bounds__(kThreads) survey(Table table, Survey op) {
  const Tile tile = table.tile(blockIdx.x);
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    Tally<F> own;
    for_each_element<F, false>(tile, [&](auto& weight, int) { own.add(weight); });
    const Tally<F> warp{fold(own.bits_used, Or{}), fold(own.mantissas, Or{}), fold(own.count, Sum{}),
                        fold(own.negatives, Sum{}), fold(own.exponents, Sum{})};
    if (threadIdx.x % kWarp == 0) warp.publish(op.statistics + tile.owner);
  });
}

}  // namespace

template <>
void run(const Launch& launch, const Survey& op) {
  start(survey, launch, launch.table.tile_count, op);
}

}  // namespace srdw::SRDW_BACKEND
