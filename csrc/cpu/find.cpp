#include "core/find.h"

#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {

template <>
void run(const Launch& launch, const FindEdges& op) {
  for_each_tile(launch, [&](auto format, const Tile tile) {
    using F = decltype(format);
    const Grid<F> grid(tile.span->grid);
    const typename F::Word reach = tile.span->setting;
    FoundBuffer found(op.found);
    for_each_hit(
        tile.count, [&](int64_t i) SRDW_LAMBDA { return near_edge(grid, F::load(tile.data, i), reach); },
        [&](int64_t i) { found.append(tile.first() + i); });
  });
}

template <>
void run(const Launch& launch, const FindFaint& op) {
  for_each_tile(launch, [&](auto format, const Tile tile) {
    using F = decltype(format);
    const int64_t columns = tile.span->columns;
    FoundBuffer found(op.found);
    for (int64_t at = 0; at < tile.count; at += columns) {
      const char* row = tile.data + at * sizeof(typename F::Bits);
      const Window<F> window(*tile.span, largest_magnitude<F>(row, columns));
      for_each_hit(
          columns, [&](int64_t i) SRDW_LAMBDA { return window.holds(F::load(row, i)); },
          [&](int64_t i) { found.append((tile.first() + at + i) * kWindow + window.depth(F::load(row, i))); });
    }
  });
}

}  // namespace srdw::SRDW_BACKEND
