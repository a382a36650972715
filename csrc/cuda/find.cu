#include "core/find.h"

#include "cuda/traverse.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

__global__ void __launch_bounds__(kThreads) find_edges(Table table, FindEdges op) {
  const Tile tile = table.tile(blockIdx.x);
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    const Edges<F> edges(*tile.span);
    for_each_element<F, false>(tile, [&](auto& weight, int i) {
      if (edges.near(weight)) op.found.append(tile.first() + i);
    });
  });
}

__global__ void __launch_bounds__(kThreads) find_faint(Table table, FindFaint op) {
  const Tile tile = table.tile(blockIdx.x);
  const int64_t columns = tile.span->columns;
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    for_each_row<F>(tile, [&](const char* row, int64_t at) {
      typename F::Word largest = 0;
      for_own_columns<F>(row, 0, columns,
                         [&](auto weight, int64_t) { largest = larger(largest, weight & F::kMagnitude); });
      const Window<F> window(*tile.span, fold(largest, Max{}));
      for_own_columns<F>(row, 0, columns, [&](auto weight, int64_t column) {
        if (window.holds(weight)) op.found.append((tile.first() + at + column) * kWindow + window.depth(weight));
      });
    });
  });
}

}  // namespace

template <>
void run(const Launch& launch, const FindEdges& op) {
  start(find_edges, launch, launch.table.tile_count, op);
}

template <>
void run(const Launch& launch, const FindFaint& op) {
  start(find_faint, launch, launch.table.tile_count, op);
}

}  // namespace srdw::SRDW_BACKEND
