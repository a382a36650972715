#include "core/low_bits.h"

#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {

template <>
void run(const Launch& launch, const ExchangeLowBits& op) {
  constexpr int64_t kAhead = 2;
  const Table& table = launch.table;
  for_each_tile(sized(launch, table.tile_count * (64 + table.spans[0].setting), 1 << 18), [&](auto format, Tile tile) {
    using F = decltype(format);
    constexpr int kSize = sizeof(typename F::Bits);
    // Copies, which no store to the weights can be taken to change.
    const ExchangeLowBits own = op;
    const Span span = *tile.span;
    tile.span = &span;
    const Grid<F> grid(span.grid);
    const int64_t start = own.start(tile), index = span.first_tile + tile.start / span.tile_size;
    if (index + kAhead < table.tile_count) {
      const Tile later = table.tile(index + kAhead);
      const uintptr_t carriers = uintptr_t(later.data) + own.start(later) * item_bytes(later.span->dtype);
      for (int at = 0; at <= 128 * kSize; at += 64) __builtin_prefetch(reinterpret_cast<const char*>(carriers + at));
    }
    Run run{start, start, 0};
    Shifted<F> shifted(own.shift, tile);
    const int64_t offset = own.offset(tile);
    for (int64_t i = start; i < tile.count && run.count < span.setting; i += 2) {
      if (!grid.carries(F::load(tile.data, i))) continue;
      own.exchange(tile, shifted, grid.shift, i, offset + run.count++);
      run.stop = i + 1;
    }
    own.runs[index] = run;
  });
}

}  // namespace srdw::SRDW_BACKEND
