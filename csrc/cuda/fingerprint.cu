#include "core/fingerprint.h"

#include "cuda/pattern.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

// One lane's sums over a row, which must be taken in the columns' order.
template <class F>
struct RowSums {
  float sum = 0, squares = 0;
  typename F::Word bits = 0;

  __device__ __forceinline__ void add(const char* staged, int64_t begin, int64_t end) {
    for_own_columns<F>(staged, begin, end, [&](auto weight, int64_t) {
      const float magnitude = readable<F>(weight);
      sum += magnitude, squares += magnitude * magnitude, bits |= magnitude > 0 ? weight : 0;
    });
  }
  __device__ __forceinline__ RowScale scale(const Span& span) const {
    const bool negative = fold(bits, Or{}) & F::kSign;
    const float total = fold(sum, Sum{});
    return RowScale(total, fold(squares, Sum{}), negative, span.columns, span.setting);
  }
};

// A warp's view of one row, a piece at a time.
template <class F>
struct RowReader {
  const char* row;
  int64_t columns;

  __device__ __forceinline__ int64_t end_of(int64_t begin) const { return smaller(columns, begin + kPiece<F>); }
  __device__ __forceinline__ const char* at(int64_t begin) const { return row + begin * sizeof(typename F::Bits); }
  __device__ __forceinline__ const char* fetch(Stage& stage, int64_t begin) const {
    copy_piece<F>(stage.place_of(row), at(begin), int(end_of(begin) - begin));
    return stage.place_of(row);
  }
  __device__ __forceinline__ void bin(const char* staged, int64_t begin, const RowPattern pattern, const RowScale scale,
                                      int32_t* sums) const {
    for_each_column<F>(staged, pattern, begin, end_of(begin), [&](auto weight, int64_t, int bin, uint32_t signs) {
      atomicAdd(sums + bin, with_sign(scale(readable<F>(weight)), signs));
    });
  }
};

// One warp to a row. Returns the warp's share of the mass.
template <class F>
__device__ __forceinline__ int64_t read_rows(const Tile& tile, const Span& span, Stage& stage, int32_t* sums) {
  int64_t mass = 0;
  for_each_row<F>(tile, [&](const char* row, int64_t at) {
    const RowReader<F> reader{row, span.columns};
    RowSums<F> own;
    for (int64_t begin = 0; begin < span.columns; begin += kPiece<F>)
      own.add(reader.fetch(stage, begin), begin, reader.end_of(begin));
    const RowScale scale = own.scale(span);
    mass += scale.mass(span.columns);
    const RowPattern pattern(span.seed, (tile.start + at) / span.columns);
    for (int64_t begin = 0; begin < span.columns; begin += kPiece<F>)
      reader.bin(span.columns > kPiece<F> ? reader.fetch(stage, begin) : stage.place_of(row), begin, pattern, scale,
                 sums);
  });
  return mass;
}

// The whole block on one row, such as an expert of a stack. All warps fetch and bin; only the first can sum in order.
template <class F>
__device__ __forceinline__ int64_t read_long_row(const Tile& tile, const Span& span, Stage* stages, int32_t* sums,
                                                 RowScale& shared) {
  constexpr int64_t kRound = kWarps * kPiece<F>;
  const RowReader<F> reader{tile.data, span.columns};
  const int warp = threadIdx.x / kWarp;
  RowSums<F> own;
  for (int64_t base = 0; base < span.columns; base += kRound) {
    if (base + warp * kPiece<F> < span.columns) reader.fetch(stages[warp], base + warp * kPiece<F>);
    __syncthreads();
    for (int64_t begin = base; warp == 0 && begin < smaller(span.columns, base + kRound); begin += kPiece<F>)
      own.add(stages[(begin - base) / kPiece<F>].place_of(tile.data), begin, reader.end_of(begin));
    __syncthreads();
  }
  const RowScale found = own.scale(span);
  if (threadIdx.x == 0) shared = found;
  __syncthreads();
  const RowScale scale = shared;
  const RowPattern pattern(span.seed, tile.start / span.columns);
  for (int64_t begin = warp * kPiece<F>; begin < span.columns; begin += kRound)
    reader.bin(reader.fetch(stages[warp], begin), begin, pattern, scale, sums);
  return warp ? 0 : scale.mass(span.columns);
}

__global__ void __launch_bounds__(kThreads) read_fingerprint(Table table, ReadFingerprint op) {
  __shared__ int32_t sums[kBins];
  Stage* stages = warp_stages();
  __shared__ RowScale scale;
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) sums[bin] = 0;
  __syncthreads();
  const Tile tile = table.tile(blockIdx.x);
  const Span span = *tile.span;
  int64_t mass = 0;
  with_format(span.dtype, [&](auto format) {
    using F = decltype(format);
    mass = is_one_row(tile) ? read_long_row<F>(tile, span, stages, sums, scale)
                            : read_rows<F>(tile, span, stages[threadIdx.x / kWarp], sums);
  });
  if (threadIdx.x % kWarp == 0) atomic_add(op.masses + tile.owner, mass);
  __syncthreads();
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) atomic_add(op.sums + bin, sums[bin]);
}

__global__ void __launch_bounds__(kThreads) shift_fingerprint(Table table, ShiftFingerprint op) {
  Stage* stages = warp_stages();
  const Tile tile = table.tile(blockIdx.x);
  const Span span = *tile.span;
  with_format(span.dtype, [&](auto format) {
    using F = decltype(format);
    const Mover<F> move(span.grid, op.undo);
    map_pieces<F>(stages, tile.data, tile.data, tile.start, tile.count, span.columns,
                  [&](char* staged, int64_t row, int64_t begin, int64_t end) {
                    shift_piece<F>(staged, RowPattern(span.seed, row), begin, end, move, op.steps,
                                   int32_t(span.setting));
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
