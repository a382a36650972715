#include "core/gradient.h"

#include "cuda/pattern.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

__global__ void __launch_bounds__(kThreads) bin_gradient(Table table, BinGradient op) {
  __shared__ int32_t sums[kBins];
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) sums[bin] = 0;
  __syncthreads();
  const Tile tile = table.tile(blockIdx.x);
  const Span span = *tile.span;
  const float scale = *op.scale;
  with_format(span.dtype, [&](auto format) {
    using F = decltype(format);
    for_each_row<F>(tile, [&](const char* row, int64_t at) {
      const int64_t number = (tile.start + at) / span.columns;
      const float* gradient = op.gradient + tile.start + at;
      const RowPattern pattern(span.seed, number);
      for_each_column<F>(row, pattern, 0, span.columns, [&](auto weight, int64_t column, int bin, uint32_t signs) {
        const uint32_t bits = reinterpret<uint32_t>(float(value_of<F>(weight)));
        const float term = gradient_term(bits, gradient[column], scale);
        atomicAdd(sums + bin, with_sign(int32_t(term), signs));
      });
    });
  });
  __syncthreads();
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) atomic_add(op.sums + bin, sums[bin]);
}

}  // namespace

template <>
void run(const Launch& launch, const BinGradient& op) {
  start(bin_gradient, launch, launch.table.tile_count, op);
}

}  // namespace srdw::SRDW_BACKEND
