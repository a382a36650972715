#include "core/find.h"

#include "cpu/magnitudes.h"

namespace srdw::SRDW_BACKEND {

template <>
void run(const Launch& launch, const FindEdges& op) {
  for_each_tile(sized(launch), [&](auto format, const Tile tile) {
    using F = decltype(format);
    const Edges<F> edges(*tile.span);
    const auto test = [&](const char* group, uint64_t) SRDW_LAMBDA {
      return within<F>(group, edges.grid.low, edges.grid.end) & ~within<F>(group, edges.low, edges.end);
    };
    FoundBuffer found(op.found);
    for_each_hit<F>(tile.data, tile.count, test, [&](int64_t i) { found.append(tile.first() + i); });
  });
}

template <>
void run(const Launch& launch, const FindFaint& op) {
  for_each_tile(sized(launch), [&](auto format, const Tile tile) {
    using F = decltype(format);
    const int64_t columns = tile.span->columns;
    FoundBuffer found(op.found);
    Shifted<F> shifted(op.shift, tile);
    for (int64_t at = 0; at < tile.count; at += columns) {
      const char* row = tile.data + at * sizeof(typename F::Bits);
      int largest = 0;
      for (int64_t i = 0; i < columns && !Window<F>::is_settled(*tile.span, largest); ++i)
        largest = Window<F>::raised(largest, shifted, F::load(row, i), at + i);
      const Window<F> window(*tile.span, largest);
      if (!window.width) continue;
      for_each_within<F>(row, columns, window.low(shifted.reach()), window.end(shifted.reach()), [&](int64_t i) {
        const auto weight = shifted(F::load(row, i), at + i);
        if (window.holds(weight)) found.append(shifted.position(at + i) * kWindow + window.depth(weight));
      });
    }
  });
}

}  // namespace srdw::SRDW_BACKEND
