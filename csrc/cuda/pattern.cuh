// How a warp walks a row of the fingerprint's pattern.
#pragma once

#include "core/fingerprint.h"
#include "cuda/traverse.cuh"

namespace srdw::SRDW_BACKEND {

static_assert(kLanes == kWarp);

// Calls visit(weight, column, bin, signs) on this lane's columns in [begin, end). `data` is where the first one lies.
template <class F, class Visit>
__device__ __forceinline__ void for_each_column(const char* data, const RowPattern pattern, int64_t begin, int64_t end,
                                                Visit visit) {
  for (int64_t from = begin, to; from < end; from = to) {
    to = smaller(end, (from / kStretch + 1) * kStretch);
    const uint32_t first = uint32_t(own_column(from));
    uint32_t signs = pattern.signs_from(first);
    int bin = pattern.bin(first);
    for_own_columns<F>(data + (from - begin) * sizeof(typename F::Bits), from, to, [&](auto weight, int64_t column) {
      visit(weight, column, bin, signs);
      bin = next_bin(bin), signs <<= 1;
    });
  }
}

// A lane's columns lie a warp apart, so vector loads cannot serve it directly. They bring a piece of the row into the
// warp's own stage in shared memory instead.
struct alignas(16) Stage {
  static constexpr int kBytes = 2048;
  char bytes[kBytes + 16];

  // Where a piece from that address lies in the stage: as far past a multiple of 16.
  __device__ __forceinline__ char* place_of(const char* piece) {
    return bytes + reinterpret_cast<uintptr_t>(piece) % 16;
  }
};

__device__ __forceinline__ Stage* warp_stages() {
  __shared__ Stage stages[kWarps];
  return stages;
}

template <class F>
constexpr int kPiece = Stage::kBytes / sizeof(typename F::Bits);

// The warp copies at most a piece, 16 bytes to a load wherever both sides allow it.
template <class F>
__device__ __forceinline__ void copy_piece(char* to, const char* from, int count) {
  constexpr int kSize = sizeof(typename F::Bits), kCount = Packet<F>::kCount, kInFlight = Stage::kBytes / 16 / kWarp;
  const uintptr_t address = reinterpret_cast<uintptr_t>(from);
  const bool alike = (address ^ reinterpret_cast<uintptr_t>(to)) % 16 == 0 && address % kSize == 0;
  const int lane = threadIdx.x % kWarp, head = alike ? smaller(count, int(-address % 16 / kSize)) : count;
  const int packets = (count - head) / kCount;
  uint4 loaded[kInFlight];
  __syncwarp();
  SRDW_UNROLL
  for (int u = 0; u < kInFlight; ++u)
    if (lane + u * kWarp < packets) loaded[u] = reinterpret_cast<const uint4*>(from + head * kSize)[lane + u * kWarp];
  SRDW_UNROLL
  for (int u = 0; u < kInFlight; ++u)
    if (lane + u * kWarp < packets) reinterpret_cast<uint4*>(to + head * kSize)[lane + u * kWarp] = loaded[u];
  for (int loose = lane; loose < count - packets * kCount; loose += kWarp) {
    const int i = loose < head ? loose : loose + packets * kCount;
    F::store(to, i, F::load(from, i));
  }
  __syncwarp();
}

// The block copies `count` weights, from index `start` of a matrix, and `from` and `to` are where that weight lies.
// On the way, the warp that has staged columns [begin, end) of a row calls change(staged, row, begin, end).
template <class F, class Change>
__device__ __forceinline__ void map_pieces(Stage* stages, const char* from, char* to, int64_t start, int64_t count,
                                           int64_t columns, Change change) {
  const int64_t across = (columns + kPiece<F> - 1) / kPiece<F>, last = start + count - 1;
  const int64_t stop = last / columns * across + last % columns / kPiece<F> + 1, warp = threadIdx.x / kWarp;
  for (int64_t piece = start / columns * across + start % columns / kPiece<F> + warp; piece < stop; piece += kWarps) {
    const int64_t row = piece / across, left = (piece - row * across) * kPiece<F>, skipped = start - row * columns;
    const int64_t begin = larger(left, skipped), end = smaller(smaller(left + kPiece<F>, columns), skipped + count);
    const int64_t at = (begin - skipped) * sizeof(typename F::Bits);
    char* staged = stages[warp].place_of(from + at);
    copy_piece<F>(staged, from + at, int(end - begin));
    change(staged, row, begin, end);
    copy_piece<F>(to + at, staged, int(end - begin));
  }
}

// Moves this lane's weights in a staged piece by one pattern's steps.
template <class F>
__device__ __forceinline__ void shift_piece(char* staged, const RowPattern pattern, int64_t begin, int64_t end,
                                            const Mover<F>& move, const int32_t* steps, int32_t weight) {
  for_each_column<F>(staged, pattern, begin, end, [&](auto old, int64_t column, int bin, uint32_t signs) {
    const int32_t amount = with_sign(__ldg(steps + bin) * weight, signs);
    F::store(staged, column - begin, move(old, amount, pattern.dither(uint32_t(column))));
  });
}

}  // namespace srdw::SRDW_BACKEND
