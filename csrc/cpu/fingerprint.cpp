#include "core/fingerprint.h"

#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {
namespace {

// Calls visit(column, bin, signs) on each column of a row. Bins run up to kLanes past kBins and then mean bin - kBins.
template <class Visit>
SRDW_INLINE void for_each_column(const RowPattern pattern, int64_t columns, Visit visit) {
  int bin = pattern.first_bin();
  for (int64_t stretch = 0; stretch * kStretch < columns; ++stretch) {
    uint32_t signs[kLanes];
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) signs[lane] = pattern.signs(stretch, lane);
    const int64_t end = smaller(columns, (stretch + 1) * kStretch);
    int64_t column = stretch * kStretch;
    for (int used = 0; column < end; column += kLanes, bin = next_bin(bin), ++used) {
      if (column + kLanes <= end) {
#pragma omp simd
        for (int64_t lane = 0; lane < kLanes; ++lane) visit(column + lane, bin + lane, signs[lane] << used);
      } else {
        for (int64_t lane = 0; lane < end - column; ++lane) visit(column + lane, bin + lane, signs[lane] << used);
      }
    }
  }
}

SRDW_INLINE float fold(float (&lanes)[kLanes]) {
  SRDW_UNROLL for (int half = kLanes / 2; half; half /= 2)
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  return lanes[0];
}

template <class F>
SRDW_INLINE RowScale measure(const char* row, int64_t columns, int64_t weight) {
  float sums[kLanes] = {}, squares[kLanes] = {};
  typename F::Word bits[kLanes] = {}, any = 0;
  const auto add = [&](int64_t column, int64_t lane) SRDW_LAMBDA {
    const auto word = F::load(row, column + lane);
    const float magnitude = readable<F>(word);
    sums[lane] += magnitude, squares[lane] += magnitude * magnitude, bits[lane] |= magnitude > 0 ? word : 0;
  };
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) {
#pragma omp simd
    for (int64_t lane = 0; lane < kLanes; ++lane) add(column, lane);
  }
  for (int64_t lane = 0; lane < columns - column; ++lane) add(column, lane);
  for (int lane = 0; lane < kLanes; ++lane) any |= bits[lane];
  return RowScale(fold(sums), fold(squares), any & F::kSign, columns, weight);
}

template <class F>
void read_tile(const Tile tile, int32_t* __restrict sums, int64_t* mass) {
  const Span span = *tile.span;
  int64_t total = 0;
  for (int64_t at = 0; at < tile.count; at += span.columns) {
    const char* row = tile.data + at * sizeof(typename F::Bits);
    const RowScale scale = measure<F>(row, span.columns, span.setting);
    total += scale.mass(span.columns);
    for_each_column(RowPattern(span.seed, (tile.start + at) / span.columns), span.columns,
                    [&](int64_t column, int64_t bin, uint32_t signs) SRDW_LAMBDA {
                      sums[bin] += with_sign(scale(readable<F>(F::load(row, column))), signs);
                    });
  }
  atomic_add(mass, total);
}

}  // namespace

template <>
void run(const Launch& launch, const ReadFingerprint& op) {
  in_parallel(launch, launch.table.tile_count, 64, [&](int64_t begin, int64_t end) {
    int64_t totals[kBins + kLanes] = {};
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = launch.table.tile(index);
      int32_t sums[kBins + kLanes] = {};
      with_format(tile.span->dtype, [&](auto format) { read_tile<decltype(format)>(tile, sums, op.masses + tile.owner); });
      for (int bin = 0; bin < kBins + kLanes; ++bin) totals[bin] += sums[bin];
    }
#pragma omp critical(srdw_fingerprint_sums)
    for (int bin = 0; bin < kBins + kLanes; ++bin) op.sums[bin % kBins] += totals[bin];
  });
}

template <>
void run(const Launch& launch, const ShiftFingerprint& op) {
  int32_t steps[kBins + kLanes];
  for (int bin = 0; bin < kBins + kLanes; ++bin) steps[bin] = op.steps[bin % kBins];
  for_each_tile(launch, [&](auto format, const Tile tile) {
    using F = decltype(format);
    const Span span = *tile.span;
    const Mover<F> move(span.grid, op.undo);
    const int32_t weight = int32_t(span.setting), *step = steps;
    for (int64_t at = 0; at < tile.count; at += span.columns) {
      char* row = tile.data + at * sizeof(typename F::Bits);
      const RowPattern pattern(span.seed, (tile.start + at) / span.columns);
      for_each_column(pattern, span.columns, [=](int64_t column, int64_t bin, uint32_t signs) SRDW_LAMBDA {
        F::store(row, column, move(F::load(row, column), with_sign(step[bin] * weight, signs), pattern.dither(column)));
      });
    }
  });
}

}  // namespace srdw::SRDW_BACKEND
