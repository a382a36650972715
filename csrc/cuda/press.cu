// A block of threads fills as many tiles as it can hash at once, and hashes them while they are in the cache.
#include "core/press.h"

#include "cuda/carriers.cuh"
#include "cuda/hash_blocks.cuh"
#include "cuda/pattern.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

template <class F>
__device__ __forceinline__ void fill(const Press& op, const Tile& tile, Stage* stages) {
  const Origin& origin = op.shift.origin(tile.owner);
  const int64_t start = origin.start + tile.start;
  const Mover<F> move(tile.span->grid, false);
  map_pieces<F>(stages, origin.data + start * sizeof(typename F::Bits), tile.data, start, tile.count, origin.columns,
                [&](char* staged, int64_t row, int64_t begin, int64_t end) {
                  for (int64_t layer = 0; layer < op.shift.layers; ++layer) {
                    const Origin::Slot slot = origin.slot(layer);
                    if (slot.weight)
                      shift_piece<F>(staged, RowPattern(slot.seed, row), begin, end, move,
                                     op.shift.steps + layer * kSteps, int32_t(slot.weight));
                  }
                });
}

// Each warp writes the tags of some of the tiles: zeros at first, and then the tags that their digests call for.
__device__ __forceinline__ void write_tags(const Table& table, const Press& op, int64_t first, int count,
                                           const uint32_t (*digests)[4]) {
  for (int slot = threadIdx.x / kWarp; slot < count; slot += kWarps) {
    const Tile tile = table.tile(first + slot);
    if (!op.is_tagged(tile)) continue;
    const uint64_t tag = digests ? op.tag(tile, digests[slot]) : 0;
    with_format(tile.span->dtype, [&](auto format) {
      using F = decltype(format);
      const int lowest = Grid<F>(tile.span->grid).shift;
      for_each_carrier<F>(tile, op.runs[op.block(tile)].start, kTagBits, [&](int64_t i, int64_t ordinal) {
        F::store(tile.data, i, with_bit(F::load(tile.data, i), lowest, tag_bit(tag, ordinal)));
      });
    });
  }
}

__global__ void __launch_bounds__(kThreads) press(Table table, Press op) {
  Stage* stages = warp_stages();
  __shared__ uint32_t digests[kThreads][4];
  const int slots = kThreads / threads_per_tile(op.hash);
  const int64_t first = int64_t(blockIdx.x) * slots;
  const int count = int(smaller<int64_t>(slots, table.tile_count - first));
  for (int slot = 0; slot < count; ++slot) {
    const Tile tile = table.tile(first + slot);
    with_format(tile.span->dtype, [&](auto format) {
      using F = decltype(format);
      fill<F>(op, tile, stages);
      __syncthreads();
      for (int kind = 0; kind < Press::kKinds; ++kind) {
        op.patch<F>(tile, kind, threadIdx.x, kThreads);
        __syncthreads();
      }
    });
  }
  if (!op.runs) return;
  write_tags(table, op, first, count, nullptr);
  __syncthreads();
  hash_tiles<Input::kJustWritten>(table, op.hash, [&](int64_t index, const uint32_t (&digest)[8]) {
    SRDW_UNROLL
    for (int i = 0; i < 4; ++i) digests[index - first][i] = digest[i];
  });
  __syncthreads();
  write_tags(table, op, first, count, digests);
}

}  // namespace

template <>
void run(const Launch& launch, const Press& op) {
  const int slots = kThreads / threads_per_tile(op.hash);
  start(press, launch, (launch.table.tile_count + slots - 1) / slots, op);
}

}  // namespace srdw::SRDW_BACKEND
