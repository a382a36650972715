#include "core/fingerprint.h"

#include "cpu/pattern.h"
#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {
namespace {

constexpr int64_t kKeptColumns = 4608;  // a row of up to so many keeps its magnitudes between the two passes

// Vector v of a run.
template <class F>
SRDW_INLINE Words weights_in(const char* run, int v) {
  return Words(load_floats<F>(run + v * kWidth * sizeof(typename F::Bits)));
}

// is_readable() for signed weights, with the signed comparison that every instruction set has.
SRDW_INLINE Words readable_weights(Words weights) {
  const Words offset = (weights & Float32::kMagnitude) + (Float32::kSign - kLeastReadable);
  return weights & Words(Integers(offset) < int32_t(Float32::kSign + kReadableRange));
}

SRDW_INLINE float total(Floats (&lanes)[kVectors]) {
  SRDW_UNROLL
  for (int half = kVectors / 2; half; half /= 2) SRDW_UNROLL
  for (int v = 0; v < half; ++v) lanes[v] += lanes[v + half];
  return fold(lanes[0], [](Floats a, Floats b) SRDW_LAMBDA { return a + b; });
}

template <class F, bool kKeep>
SRDW_INLINE RowScale measure(const Row<F>& row, int64_t weight, float* kept) {
  Floats sums[kVectors] = {}, squares[kVectors] = {};
  Words bits = {};
  const auto add = [&](const char* run, int64_t column) SRDW_LAMBDA {
    SRDW_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Words weights = readable_weights(weights_in<F>(run, v));
      const Floats magnitudes = Floats(weights & Float32::kMagnitude);
      sums[v] += magnitudes, squares[v] += magnitudes * magnitudes, bits |= weights;
      if (kKeep) store(kept + column + v * kWidth, magnitudes);
    }
  };
  for (int64_t column = 0; column < row.whole; column += kLanes) add(row.data + column * row.kSize, column);
  if (row.whole < row.columns) add(row.tail, row.whole);
  const bool negative = fold(bits, [](Words a, Words b) SRDW_LAMBDA { return a | b; }) >> 31;
  return RowScale(total(sums), total(squares), negative, row.columns, weight);
}

template <class F, bool kKeep>
void read_tile(const Tile tile, int32_t* __restrict sums, int64_t* mass) {
  constexpr int kSize = sizeof(typename F::Bits);
  const Span span = *tile.span;
  char spares[2][kLanes * 8] = {};
  alignas(64) float magnitudes_of[2][kKeep ? kKeptColumns : 1];
  const auto row_at = [&](int64_t at, int side)
                          SRDW_LAMBDA { return Row<F>(tile.data + at * kSize, span.columns, spares[side]); };
  int64_t scaled = 0, number = tile.start / span.columns;
  // Each row is measured a turn early, so that its divisions and its root are done while the last one is binned.
  Row<F> next = row_at(0, number & 1);
  RowScale next_scale = measure<F, kKeep>(next, span.setting, magnitudes_of[number & 1]);
  for (int64_t at = span.columns; at <= tile.count; at += span.columns, ++number) {
    const Row<F> row = next;
    const RowScale scale = next_scale;
    const float* kept = magnitudes_of[number & 1];
    if (at < tile.count) {
      next = row_at(at, ~number & 1);
      next_scale = measure<F, kKeep>(next, span.setting, magnitudes_of[~number & 1]);
    }
    const RowPattern pattern(span.seed, number);
    scaled += scale.mass(span.columns);
    const auto add = [&](int64_t column, int bin, const Words* signs, bool cut) SRDW_LAMBDA {
      fetch_ahead(row.data + ((kKeep ? 2 * span.columns : 0) + column) * kSize, kLanes * kSize);
      SRDW_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats magnitudes =
            kKeep ? load<Floats>(kept + column + v * kWidth)
                  : Floats(readable_weights(weights_in<F>(row.run(column), v)) & Float32::kMagnitude);
        Words values = Words(__builtin_convertvector(magnitudes * scale.scale - scale.centre, Integers));
        if (cut) values = lane_numbers() + v * kWidth < uint32_t(span.columns - column) ? values : Words{};
        int32_t* own = sums + bin + v * kWidth;
        store(own, load<Words>(own) + with_signs(values, signs[v]));
      }
    };
    for_each_run(pattern, 0, row.whole,
                 [&](int64_t column, int bin, const Words* signs) SRDW_LAMBDA { add(column, bin, signs, false); });
    for_each_run(pattern, row.whole, span.columns,
                 [&](int64_t column, int bin, const Words* signs) SRDW_LAMBDA { add(column, bin, signs, true); });
  }
  atomic_add(mass, scaled);
}

}  // namespace

template <>
void run(const Launch& launch, const ReadFingerprint& op) {
  in_parallel(sized(launch), launch.table.tile_count, 64, [&](int64_t begin, int64_t end) {
    int64_t totals[kBins + kLanes] = {};
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = launch.table.tile(index);
      int32_t sums[kBins + kLanes] = {};
      with_format(tile.span->dtype, [&](auto format) {
        using F = decltype(format);
        (tile.span->columns <= kKeptColumns ? read_tile<F, true> : read_tile<F, false>)(tile, sums,
                                                                                        op.masses + tile.owner);
      });
      for (int bin = 0; bin < kBins + kLanes; ++bin) totals[bin] += sums[bin];
    }
#pragma omp critical(srdw_fingerprint_sums)
    for (int bin = 0; bin < kBins + kLanes; ++bin) op.sums[bin % kBins] += totals[bin];
  });
}

}  // namespace srdw::SRDW_BACKEND
