// How a GPU walks a table: one block of threads for each tile. The files in cuda/ are compiled by nvcc, and for the
// tests also by the host compiler against tests/cuda_emulator, each time into namespace SRDW_BACKEND.
#pragma once

#include <stdexcept>

#include "core/table.h"
#include "cuda/device.cuh"

namespace srdw::SRDW_BACKEND {

constexpr int kThreads = 256;
constexpr int kWarp = 32;
constexpr int kWarps = kThreads / kWarp;
constexpr unsigned kAllLanes = ~0u;

// Queues kernel(table, op) on the launch's stream.
template <class Op>
void start(void (*kernel)(Table, Op), const Launch& launch, int64_t blocks, const Op& op) {
  if (!blocks) return;
  if (blocks > INT32_MAX) throw std::length_error("a launch is limited to 2^31 - 1 blocks");
  const OnDevice guard(launch.device);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(blocks)), config.blockDim = dim3(kThreads),
  config.stream = cudaStream_t(launch.stream);
  check(cudaLaunchKernelEx(&config, kernel, launch.table, op));
}

// Waits for the launch's stream, and returns a word of device memory.
inline int64_t wait_for(const Launch& launch, const int64_t* word) {
  const OnDevice guard(launch.device);
  int64_t value;
  check(cudaMemcpyAsync(&value, word, sizeof value, cudaMemcpyDeviceToHost, cudaStream_t(launch.stream)));
  check(cudaStreamSynchronize(cudaStream_t(launch.stream)));
  return value;
}

template <class F>
struct alignas(16) Packet {
  static constexpr int kCount = 16 / sizeof(typename F::Bits);
  typename F::Bits items[kCount];
};

// Calls visit(weight&, index) on each element of a tile of fewer than 2^31 elements, with four 16-byte loads in flight.
// Unless `bytes` is null, bytes[index] receives the result, in one store for each packet where they are aligned.
template <class F, bool kWrite, class Visit>
__device__ __forceinline__ void map_to_bytes(const Tile& tile, uint8_t* bytes, Visit visit) {
  constexpr int kCount = Packet<F>::kCount, kInFlight = 4;
  struct alignas(kCount) Results {
    uint8_t items[kCount];
  };
  const int count = int(tile.count), thread = threadIdx.x;
  const int head = smaller(count, int(-reinterpret_cast<uintptr_t>(tile.data) % 16 / sizeof(typename F::Bits)));
  const int packets = (count - head) / kCount;
  const bool aligned = (reinterpret_cast<uintptr_t>(bytes) + head) % kCount == 0;
  uint4* body = reinterpret_cast<uint4*>(tile.data + head * sizeof(typename F::Bits));
  for (int base = thread; base < packets; base += kInFlight * kThreads) {
    uint4 loaded[kInFlight];
    SRDW_UNROLL
    for (int u = 0; u < kInFlight; ++u)
      if (base + u * kThreads < packets) loaded[u] = body[base + u * kThreads];
    SRDW_UNROLL
    for (int u = 0; u < kInFlight; ++u) {
      const int at = base + u * kThreads, first = head + at * kCount;
      if (at >= packets) break;
      Packet<F> packet = reinterpret<Packet<F>>(loaded[u]);
      Results results;
      SRDW_UNROLL
      for (int i = 0; i < kCount; ++i) {
        typename F::Word weight = packet.items[i];
        results.items[i] = visit(weight, first + i);
        packet.items[i] = typename F::Bits(weight);
      }
      if (kWrite) body[at] = reinterpret<uint4>(packet);
      if (!bytes) continue;
      if (aligned) *reinterpret_cast<Results*>(bytes + first) = results;
      else SRDW_UNROLL
      for (int i = 0; i < kCount; ++i) bytes[first + i] = results.items[i];
    }
  }
  const int loose = thread < head ? thread : thread + packets * kCount;
  if (loose < count) {
    typename F::Word weight = F::load(tile.data, loose);
    const uint8_t result = visit(weight, loose);
    if (kWrite) F::store(tile.data, loose, weight);
    if (bytes) bytes[loose] = result;
  }
}

template <class F, bool kWrite, class Visit>
__device__ __forceinline__ void for_each_element(const Tile& tile, Visit visit) {
  map_to_bytes<F, kWrite>(tile, nullptr, [&](auto& weight, int i) { return visit(weight, i), false; });
}

// Calls visit(data, index of the row's first element in the tile) on each row of a tile, one warp to a row.
template <class F, class Visit>
__device__ __forceinline__ void for_each_row(const Tile& tile, Visit visit) {
  const int64_t columns = tile.span->columns;
  for (int64_t at = threadIdx.x / kWarp * columns; at < tile.count; at += kThreads / kWarp * columns)
    visit(tile.data + at * sizeof(typename F::Bits), at);
}

// Whether the rows are so long that each has a block of its own.
__device__ __forceinline__ bool is_one_row(const Tile& tile) { return tile.span->tile_size == tile.span->columns; }

// This lane's first column from `begin` on.
__device__ __forceinline__ int64_t own_column(int64_t begin) { return begin + (threadIdx.x - unsigned(begin)) % kWarp; }

// Calls visit(weight, column) on this lane's columns in [begin, end), in order, with eight loads in flight. `data` is
// where column `begin` lies.
template <class F, class Visit>
__device__ __forceinline__ void for_own_columns(const char* data, int64_t begin, int64_t end, Visit visit) {
  constexpr int kInFlight = 8;
  int64_t column = own_column(begin);
  for (; column + (kInFlight - 1) * kWarp < end; column += kInFlight * kWarp) {
    typename F::Word loaded[kInFlight];
    SRDW_UNROLL
    for (int u = 0; u < kInFlight; ++u) loaded[u] = F::load(data, column - begin + u * kWarp);
    SRDW_UNROLL
    for (int u = 0; u < kInFlight; ++u) visit(loaded[u], column + u * kWarp);
  }
  for (; column < end; column += kWarp) visit(F::load(data, column - begin), column);
}

// Folds a warp's values by halves. Every lane must call it, and every lane gets the result.
template <class T, class Join>
__device__ __forceinline__ T fold(T value, Join join) {
  SRDW_UNROLL
  for (int half = kWarp / 2; half; half /= 2) value = join(value, __shfl_xor_sync(kAllLanes, value, half));
  return value;
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};
struct Or {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a | b;
  }
};
struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return larger(a, b);
  }
};

}  // namespace srdw::SRDW_BACKEND
