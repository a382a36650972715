// How the CPU walks a table. Every file in cpu/ is compiled once per instruction set, into namespace SRDW_BACKEND.
#pragma once

#include "core/table.h"

#define SRDW_LAMBDA __attribute__((always_inline))

namespace srdw::SRDW_BACKEND {

// The launch, on one thread if `work` is under `least`. On a busy machine, waiting for a second thread can cost a whole
// time slice, so jobs of under about 0.3 ms do without.
inline Launch sized(Launch launch, int64_t work, int64_t least) {
  if (work < least) launch.threads = 1;
  return launch;
}

// The same for a scan of the whole table.
inline Launch sized(const Launch& launch, int64_t least = 1 << 20) {
  const Span &first = launch.table.spans[0], &last = launch.table.spans[launch.table.span_count - 1];
  return sized(launch, last.first + last.count - first.first + 64 * launch.table.tile_count, least);
}

// As many tiles as hold the elements of `full` full ones, or near it: handing out a range costs more than a tiny tile.
inline int64_t grain_for(const Launch& launch, int64_t full) {
  const Span &first = launch.table.spans[0], &last = launch.table.spans[launch.table.span_count - 1];
  return full * larger<int64_t>(1, smaller<int64_t>(8, 8192 * launch.table.tile_count /
                                                           (last.first + last.count - first.first + 1)));
}

// Calls work(begin, end) on ranges of at most `most` items that together cover [0, count), on all threads.
template <class Work>
void in_parallel(const Launch& launch, int64_t count, int64_t most, Work work) {
  if (launch.threads == 1 || count == 1) {
    for (int64_t begin = 0; begin < count; begin += most) work(begin, smaller(count, begin + most));
    return;
  }
  const int64_t grain = larger<int64_t>(1, smaller(most, count / (8 * launch.threads)));
#pragma omp parallel for schedule(dynamic) num_threads(launch.threads)
  for (int64_t begin = 0; begin < count; begin += grain) work(begin, smaller(count, begin + grain));
}

// Asks for the start of a tensor that is soon to come. Among tiny tensors, no forward scan would have reached it.
SRDW_INLINE void fetch_tensor_after(const Table& table, const Tile& tile) {
  constexpr int kAhead = 4;
  if (tile.start || tile.owner + kAhead >= table.span_count) return;
  const Span& span = tile.span[kAhead];
  const int64_t bytes = smaller<int64_t>(span.count * item_bytes(span.dtype), 2048);
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(span.data + at);
}

// Calls work(format, tile) on tiles [begin, end), on this thread. All spans must be floating-point.
template <class Work>
void visit_tiles(const Launch& launch, int64_t begin, int64_t end, Work work) {
  for (int64_t index = begin; index < end; ++index) {
    const Tile tile = launch.table.tile(index);
    fetch_tensor_after(launch.table, tile);
    with_format(tile.span->dtype, [&](auto format) { work(format, tile); });
  }
}

// The same on every tile, on all threads.
template <class Work>
void for_each_tile(const Launch& launch, Work work) {
  in_parallel(launch, launch.table.tile_count, grain_for(launch, 32),
              [&](int64_t begin, int64_t end) { visit_tiles(launch, begin, end, work); });
}

// Asks for the bytes that a forward scan will need soon.
SRDW_INLINE void fetch_ahead(const void* data, int bytes) {
  constexpr uintptr_t kDistance = 3072;
  for (int at = 0; at < bytes; at += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(uintptr_t(data) + kDistance + at));
}

constexpr int kPiece = 256;

// Calls visit(begin, end) on short pieces of a tile, and fetches ahead of each.
template <class F, class Visit>
SRDW_INLINE void for_each_piece(const Tile& tile, Visit visit) {
  constexpr int kSize = sizeof(typename F::Bits);
  int64_t at = 0;
  for (; at + kPiece <= tile.count; at += kPiece) {
    fetch_ahead(tile.data + at * kSize, kPiece * kSize);
    visit(at, at + kPiece);
  }
  if (at < tile.count) visit(at, tile.count);
}

// Batches appends, which would otherwise fight over the shared counter.
class FoundBuffer {
 public:
  explicit FoundBuffer(const Found& found) : found_(found) {}
  ~FoundBuffer() { flush(); }
  void append(int64_t item) {
    items_[count_++] = item;
    if (count_ == kCapacity) flush();
  }

 private:
  static constexpr int kCapacity = 512;
  void flush() {
    if (count_) found_.append(items_, count_);
    count_ = 0;
  }
  const Found found_;
  int64_t items_[kCapacity];
  int count_ = 0;
};

}  // namespace srdw::SRDW_BACKEND
