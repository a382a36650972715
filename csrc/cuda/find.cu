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

__global__ void __launch_bounds__(kThreads, 2) find_faint(Table table, FindFaint op) {
  const Tile tile = table.tile(blockIdx.x);
  const int64_t columns = tile.span->columns;
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    Shifted<F> shifted(op.shift, tile);
    // Searches columns [begin, end) of the row that starts at that element.
    const auto search = [&](int64_t at, int64_t begin, int64_t end) {
      int largest = 0;
      for (int64_t base = 0; base < columns && !Window<F>::is_settled(*tile.span, largest); base += kWarp) {
        const int64_t i = at + own_column(base);
        if (i < at + columns) largest = Window<F>::raised(largest, shifted, F::load(tile.data, i), i);
        largest = fold(largest, Max{});
      }
      const Window<F> window(*tile.span, largest);
      if (!window.width) return;
      const auto low = window.low(shifted.reach()), range = window.end(shifted.reach()) - low;
      for_own_columns<F>(tile.data + (at + begin) * sizeof(typename F::Bits), begin, end,
                         [&](auto old, int64_t column) {
                           if ((old & F::kMagnitude) - low >= range) return;
                           const auto weight = shifted(old, at + column);
                           if (window.holds(weight))
                             op.found.append(shifted.position(at + column) * kWindow + window.depth(weight));
                         });
    };
    const int warp = threadIdx.x / kWarp;
    if (is_one_row(tile)) search(0, columns * warp / kWarps, columns * (warp + 1) / kWarps);
    else for_each_row<F>(tile, [&](const char*, int64_t at) { search(at, 0, columns); });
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
