#include "core/fingerprint.h"

#include "cpu/pattern.h"
#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {
namespace {

// The signed weights of vector v of a run, with 0 for those that are not readable.
template <class F>
SRDW_INLINE Words readable_weights(const char* run, int v) {
  const Words weights = Words(load_floats<F>(run + v * kWidth * sizeof(typename F::Bits)));
  return is_readable(weights & Float32::kMagnitude) ? weights : Words{};
}

SRDW_INLINE float total(Floats (&lanes)[kVectors]) {
  SRDW_UNROLL
  for (int half = kVectors / 2; half; half /= 2) SRDW_UNROLL
  for (int v = 0; v < half; ++v) lanes[v] += lanes[v + half];
  return fold(lanes[0], [](Floats a, Floats b) SRDW_LAMBDA { return a + b; });
}

template <class F>
SRDW_INLINE RowScale measure(const Row<F>& row, int64_t weight) {
  Floats sums[kVectors] = {}, squares[kVectors] = {};
  Words bits = {};
  for (int64_t column = 0; column < row.columns; column += kLanes) {
    const char* run = row.run(column);
    SRDW_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Words weights = readable_weights<F>(run, v);
      const Floats magnitudes = Floats(weights & Float32::kMagnitude);
      sums[v] += magnitudes, squares[v] += magnitudes * magnitudes, bits |= weights;
    }
  }
  const bool negative = fold(bits, [](Words a, Words b) SRDW_LAMBDA { return a | b; }) >> 31;
  return RowScale(total(sums), total(squares), negative, row.columns, weight);
}

template <class F>
void read_tile(const Tile tile, int32_t* __restrict sums, int64_t* mass) {
  constexpr int kSize = sizeof(typename F::Bits);
  const Span span = *tile.span;
  char spare[kLanes * 8] = {};
  int64_t scaled = 0, number = tile.start / span.columns;
  for (int64_t at = 0; at < tile.count; at += span.columns, ++number) {
    const Row<F> row(tile.data + at * kSize, span.columns, spare);
    const RowScale scale = measure(row, span.setting);
    scaled += scale.mass(span.columns);
    for_each_run(RowPattern(span.seed, number), span.columns,
                 [&](int64_t column, int bin, const Words* signs) SRDW_LAMBDA {
                   const auto add = [&](const char* run, auto keep) SRDW_LAMBDA {
                     SRDW_UNROLL
                     for (int v = 0; v < kVectors; ++v) {
                       const Floats magnitudes = Floats(readable_weights<F>(run, v) & Float32::kMagnitude);
                       const Words values =
                           keep(Words(__builtin_convertvector(magnitudes * scale.scale - scale.centre, Integers)), v);
                       int32_t* own = sums + bin + v * kWidth;
                       store(own, load<Words>(own) + (Integers(signs[v]) < 0 ? -values : values));
                     }
                   };
                   fetch_ahead(row.data + (span.columns + column) * kSize, kLanes * kSize);
                   if (column < row.whole)
                     add(row.data + column * kSize, [](Words values, int) SRDW_LAMBDA { return values; });
                   else
                     add(row.tail, [&](Words values, int v) SRDW_LAMBDA {
                       return lane_numbers() + v * kWidth < uint32_t(span.columns - column) ? values : Words{};
                     });
                 });
  }
  atomic_add(mass, scaled);
}

template <class F>
void shift_tile(const Tile tile, const int32_t* __restrict steps, bool undo) {
  constexpr int kSize = sizeof(typename F::Bits);
  const Span span = *tile.span;
  const Mover<F> move(span.grid, undo);
  const int32_t weight = int32_t(span.setting);
  char spare[kLanes * 8] = {};
  int64_t number = tile.start / span.columns;
  for (int64_t at = 0; at < tile.count; at += span.columns, ++number) {
    const Row<F> row(tile.data + at * kSize, span.columns, spare);
    const RowPattern pattern(span.seed, number);
    for_each_run(pattern, span.columns, [&](int64_t column, int bin, const Words* signs) SRDW_LAMBDA {
      char* run = row.run(column);
      uint32_t own[kLanes];
      SRDW_UNROLL
      for (int v = 0; v < kVectors; ++v) store(own + v * kWidth, signs[v]);
      fetch_ahead(run, kLanes * kSize);
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        const int32_t amount = with_sign(steps[bin + lane] * weight, own[lane]);
        F::store(run, lane, move(F::load(run, lane), amount, pattern.dither(uint32_t(column + lane))));
      }
    });
    row.write_tail();
  }
}

}  // namespace

template <>
void run(const Launch& launch, const ReadFingerprint& op) {
  in_parallel(sized(launch), launch.table.tile_count, 64, [&](int64_t begin, int64_t end) {
    int64_t totals[kBins + kLanes] = {};
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = launch.table.tile(index);
      int32_t sums[kBins + kLanes] = {};
      with_format(tile.span->dtype,
                  [&](auto format) { read_tile<decltype(format)>(tile, sums, op.masses + tile.owner); });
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
  for_each_tile(sized(launch),
                [&](auto format, const Tile tile) { shift_tile<decltype(format)>(tile, steps, op.undo); });
}

}  // namespace srdw::SRDW_BACKEND
