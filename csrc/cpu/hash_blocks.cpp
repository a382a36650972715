#include "cpu/blake3_lanes.h"
#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {
namespace {

constexpr int kForestChunks = 1024;
constexpr int64_t kSubtreeBytes = int64_t(kForestChunks) * kChunkBytes;

// Hashes many trees together, a level at a time, so that short blocks and upper levels also fill the lanes.
class Forest {
 public:
  explicit Forest(const HashBlocks& op)
      : whole_(op, 0, kChunkStart, kChunkEnd),
        partial_(op, 0, kChunkStart, kChunkEnd),
        short_(op, 0, kChunkStart, kChunkEnd),
        parents_(op, kParent, 0, 0),
        ahead_(op.ahead) {}

  // Adds the tree over at most kSubtreeBytes of a tile. Its result is ready after flush().
  void add(const Tile& tile, const Run* cleared, int64_t from, int64_t bytes, bool root, uint32_t* result) {
    const int chunks = int(chunks_in(bytes));
    const int64_t ahead = ahead_ ? ahead_ : tile.count > kChunkBytes * 4 ? kInputs * kChunkBytes : 0;
    if (used_ + chunks > kForestChunks) flush();
    if (chunks > 1) trees_[tree_count_++] = {used_, chunks, root, result};
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const int64_t at = from + int64_t(chunk) * kChunkBytes, length = smaller<int64_t>(kChunkBytes, from + bytes - at);
      Lanes& lanes = length == kChunkBytes ? whole_ : length > kChunkBytes / 2 ? partial_ : short_;
      const char* data = tile.data + at;
      const bool edited = cleared && touches(*cleared, *tile.span, at, length);
      if (edited || length % 64) {
        char* copy = lanes.scratch();
        memcpy(copy, data, length);
        memset(copy + length, 0, -length & 63);
        if (edited) clear_low_bits(*cleared, *tile.span, copy, at, length);
        data = copy;
      }
      lanes.add(data, reinterpret_cast<const char*>(uintptr_t(tile.data) + at + ahead), length, at / kChunkBytes,
                root && chunks == 1, chunks == 1 ? result : chains_[0][used_++]);
    }
  }

  void flush() {
    whole_.flush(), partial_.flush(), short_.flush();
    for (int level = 0; tree_count_; level ^= 1) {
      int kept = 0;
      for (int t = 0; t < tree_count_; ++t) {
        Tree tree = trees_[t];
        const auto from = chains_[level] + tree.first, to = chains_[level ^ 1] + tree.first;
        const bool top = tree.width == 2;
        for (int i = 0; i < tree.width / 2; ++i) {
          const char* pair = reinterpret_cast<const char*>(from + 2 * i);
          parents_.add(pair, pair, 64, 0, top && tree.root, top ? tree.result : to[i]);
        }
        if (tree.width % 2) memcpy(to[tree.width / 2], from[tree.width - 1], 32);
        tree.width = (tree.width + 1) / 2;
        if (!top) trees_[kept++] = tree;
      }
      parents_.flush();
      tree_count_ = kept;
    }
    used_ = 0;
  }

 private:
  struct Tree {
    int first, width;
    bool root;
    uint32_t* result;
  };

  Lanes whole_, partial_, short_, parents_;  // lanes wait for the longest among them
  const int64_t ahead_;
  alignas(64) uint32_t chains_[2][kForestChunks][8];
  Tree trees_[kForestChunks / 2];
  int used_ = 0, tree_count_ = 0;
};

}  // namespace

template <>
void run(const Launch& launch, const HashBlocks& op) {
  const int64_t grain = larger(grain_for(launch, 16), 2 * kSubtreeBytes / op.longest);
  in_parallel(sized(launch), launch.table.tile_count, grain, [&](int64_t begin, int64_t end) {
    Forest forest(op);
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = launch.table.tile(index);
      fetch_tensor_after(launch.table, tile);
      const Run* cleared = op.cleared ? op.cleared + index : nullptr;
      const int64_t bytes = tile.count * item_bytes(tile.span->dtype);
      if (bytes <= kSubtreeBytes) {
        forest.add(tile, cleared, 0, bytes, true, op.digests + 8 * index);
        continue;
      }
      SubtreeStack stack;
      for (int64_t from = 0; from < bytes; from += kSubtreeBytes) {
        uint32_t subtree[8];
        forest.add(tile, cleared, from, smaller(kSubtreeBytes, bytes - from), false, subtree);
        forest.flush();
        stack.push(op, subtree, from / kSubtreeBytes, from + kSubtreeBytes >= bytes);
      }
      memcpy(op.digests + 8 * index, stack.chains[0], 32);
    }
    forest.flush();
  });
}

}  // namespace srdw::SRDW_BACKEND
