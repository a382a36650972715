#include "core/press.h"

#include "cpu/shift.h"

namespace srdw::SRDW_BACKEND {

template <>
void run(const Launch& launch, const HashBlocks& op);

namespace {

// Tiles that are hashed together: enough to fill the lanes, and few enough to stay in the second cache.
constexpr int64_t kLotBytes = 1 << 17;
constexpr int kLotTiles = 64;

const char* source_of(const Press& op, const Tile& tile) {
  const Origin& origin = op.shift.origin(tile.owner);
  return origin.data + (origin.start + tile.start) * item_bytes(tile.span->dtype);
}

void fill(const Press& op, const Tile tile) {
  const Origin& origin = op.shift.origin(tile.owner);
  shift_into(op.shift, origin, *tile.span, source_of(op, tile), origin.start + tile.start, tile.count, tile.data);
  with_format(tile.span->dtype, [&](auto format) {
    for (int kind = 0; kind < Press::kKinds; ++kind) op.patch<decltype(format)>(tile, kind);
  });
}

void write_tag(const Tile tile, const Run run, uint64_t tag) {
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    const Grid<F> grid(tile.span->grid);
    for (int64_t i = run.start, ordinal = 0; i < run.stop; i += 2) {
      const auto weight = F::load(tile.data, i);
      if (grid.carries(weight)) F::store(tile.data, i, with_bit(weight, grid.shift, tag_bit(tag, ordinal++)));
    }
  });
}

// Presses some tiles from `begin` on, and returns the next one.
int64_t press_lot(const Launch& launch, const Press& op, int64_t begin, int64_t end) {
  Tile tiles[kLotTiles];
  Span spans[kLotTiles];
  int32_t owners[kLotTiles], count = 0;
  uint32_t digests[kLotTiles][8];
  HashBlocks hash = op.hash;
  for (int64_t bytes = 0; begin < end && bytes < kLotBytes && count < kLotTiles; ++begin) {
    const Tile tile = launch.table.tile(begin);
    fill(op, tile);
    if (!op.is_tagged(tile)) continue;
    write_tag(tile, op.runs[op.block(tile)], 0);
    Span& span = spans[count] = *tile.span;
    span.data = tile.data, span.count = tile.count, span.first_tile = count;
    tiles[count] = tile, owners[count] = count, ++count;
    bytes += tile.count * item_bytes(span.dtype);
  }
  if (!count) return begin;
  // Hashing leaves the memory idle, so it fetches the originals of the next lot.
  if (begin < launch.table.tile_count)
    hash.ahead = int64_t(uintptr_t(source_of(op, launch.table.tile(begin))) - uintptr_t(tiles[0].data));
  hash.digests = digests[0];
  run(Launch{{spans, owners, count, count}, launch.device, nullptr, 1}, hash);
  for (int at = 0; at < count; ++at) write_tag(tiles[at], op.runs[op.block(tiles[at])], op.tag(tiles[at], digests[at]));
  return begin;
}

}  // namespace

template <>
void run(const Launch& launch, const Press& op) {
  in_parallel(sized(launch), launch.table.tile_count, grain_for(launch, 64), [&](int64_t begin, int64_t end) {
    while (begin < end) begin = press_lot(launch, op, begin, end);
  });
}

}  // namespace srdw::SRDW_BACKEND
