#include "core/fingerprint.h"

#include "cuda/pattern.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

__global__ void __launch_bounds__(kThreads) read_fingerprint(Table table, ReadFingerprint op) {
  __shared__ int32_t sums[kBins];
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) sums[bin] = 0;
  __syncthreads();
  const Tile tile = table.tile(blockIdx.x);
  const Span span = *tile.span;
  int64_t mass = 0;
  with_format(span.dtype, [&](auto format) {
    using F = decltype(format);
    for_each_row<F>(tile, [&](const char* row, int64_t at) {
      float sum = 0, squares = 0;
      typename F::Word bits = 0;
      for_own_columns<F>(row, 0, span.columns, [&](auto weight, int64_t) {
        const float magnitude = readable<F>(weight);
        sum += magnitude, squares += magnitude * magnitude, bits |= magnitude > 0 ? weight : 0;
      });
      const bool negative = fold(bits, Or{}) & F::kSign;
      sum = fold(sum, Sum{}), squares = fold(squares, Sum{});
      const RowScale scale(sum, squares, negative, span.columns, span.setting);
      mass += scale.mass(span.columns);
      const RowPattern pattern(span.seed, (tile.start + at) / span.columns);
      for_each_column<F>(row, pattern, span.columns, [&](auto weight, int64_t, int bin, uint32_t signs) {
        atomicAdd(sums + bin, with_sign(scale(readable<F>(weight)), signs));
      });
    });
  });
  if (threadIdx.x % kWarp == 0) atomic_add(op.masses + tile.owner, mass);
  __syncthreads();
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) atomic_add(op.sums + bin, sums[bin]);
}

__global__ void __launch_bounds__(kThreads) shift_fingerprint(Table table, ShiftFingerprint op) {
  __shared__ int32_t scaled[kBins];
  int32_t* steps = scaled;
  const Tile tile = table.tile(blockIdx.x);
  const Span span = *tile.span;
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) steps[bin] = op.steps[bin] * int32_t(span.setting);
  __syncthreads();
  with_format(span.dtype, [&](auto format) {
    using F = decltype(format);
    const Mover<F> move(span.grid, op.undo);
    for_each_row<F>(tile, [&](char* row, int64_t at) {
      const RowPattern pattern(span.seed, (tile.start + at) / span.columns);
      for_each_column<F>(row, pattern, span.columns, [&](auto weight, int64_t column, int bin, uint32_t signs) {
        F::store(row, column, move(weight, with_sign(steps[bin], signs), pattern.dither(uint32_t(column))));
      });
    });
  });
}

}  // namespace

template <>
void run(const Launch& launch, const ReadFingerprint& op) {
  start(read_fingerprint, launch, launch.table.tile_count, op);
}

template <>
void run(const Launch& launch, const ShiftFingerprint& op) {
  start(shift_fingerprint, launch, launch.table.tile_count, op);
}

}  // namespace srdw::SRDW_BACKEND
