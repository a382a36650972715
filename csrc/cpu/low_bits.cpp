#include "core/low_bits.h"

#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {

template <>
void run(const Launch& launch, const ExchangeLowBits& op) {
  for_each_tile(sized(launch, launch.table.tile_count * (64 + launch.table.spans[0].setting), 1 << 18), [&](auto format, const Tile tile) {
    using F = decltype(format);
    const Grid<F> grid(tile.span->grid);
    const int64_t start = op.start(tile), wanted = tile.span->setting;
    Run run{start, start, 0};
    for (int64_t i = start; i < tile.count && run.count < wanted; i += 2) {
      if (!grid.carries(F::load(tile.data, i))) continue;
      op.exchange(tile, grid, i, run.count++);
      run.stop = i + 1;
    }
    op.runs[tile.span->first_tile + tile.start / tile.span->tile_size] = run;
  });
}

}  // namespace srdw::SRDW_BACKEND
