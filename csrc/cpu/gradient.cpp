#include "core/gradient.h"

#include "cpu/pattern.h"
#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {
namespace {

template <class F>
void bin_tile(const Tile tile, const BinGradient op, uint32_t* __restrict sums) {
  constexpr int kSize = sizeof(typename F::Bits);
  const Span span = *tile.span;
  const float scale = *op.scale;
  char* gradients = reinterpret_cast<char*>(const_cast<float*>(op.gradient + tile.start));
  char spare[2][kLanes * 8] = {};
  int64_t number = tile.start / span.columns;
  for (int64_t at = 0; at < tile.count; at += span.columns, ++number) {
    const Row<F> weights(tile.data + at * kSize, span.columns, spare[0]);
    const Row<Float32> gradient(gradients + at * sizeof(float), span.columns, spare[1]);
    for_each_run(RowPattern(span.seed, number), 0, span.columns,
                 [&](int64_t column, int bin, const Words* signs) SRDW_LAMBDA {
                   SRDW_UNROLL
                   for (int v = 0; v < kVectors; ++v) {
                     const Floats terms = gradient_term(Words(load_floats<F>(weights.run(column) + v * kWidth * kSize)),
                                                        load<Floats>(gradient.run(column) + v * sizeof(Floats)), scale);
                     const Words values = Words(__builtin_convertvector(terms, Integers));
                     uint32_t* own = sums + bin + v * kWidth;
                     store(own, load<Words>(own) + (Integers(signs[v]) < 0 ? -values : values));
                   }
                 });
  }
}

}  // namespace

template <>
void run(const Launch& launch, const BinGradient& op) {
  in_parallel(sized(launch), launch.table.tile_count, 64, [&](int64_t begin, int64_t end) {
    int64_t totals[kBins] = {};
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = launch.table.tile(index);
      uint32_t sums[kBins + kLanes] = {};
      with_format(tile.span->dtype, [&](auto format) { bin_tile<decltype(format)>(tile, op, sums); });
      for (int bin = 0; bin < kLanes; ++bin) sums[bin] += sums[kBins + bin];
      for (int bin = 0; bin < kBins; ++bin) totals[bin] += int32_t(sums[bin]);
    }
#pragma omp critical(srdw_gradient_sums)
    for (int bin = 0; bin < kBins; ++bin) op.sums[bin] += totals[bin];
  });
}

}  // namespace srdw::SRDW_BACKEND
