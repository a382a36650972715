// One thread to a 1 KiB chunk. A block of threads hashes several short tiles at once, or one long tile in rounds.
#pragma once

#include "core/hash_blocks.h"
#include "cuda/traverse.cuh"

namespace srdw::SRDW_BACKEND {

// The cache for read-only data may not serve what the same kernel has written.
enum class Input { kAsItIs, kCleared, kJustWritten };

struct Rotate {
  static constexpr int kTogether = 1;

  template <int kBy>
  static __device__ __forceinline__ uint32_t right(uint32_t word) {
    if constexpr (kBy == 16) return __byte_perm(word, 0, 0x1032);
    else if constexpr (kBy == 8) return __byte_perm(word, 0, 0x0321);
    else return __funnelshift_r(word, word, kBy);
  }
};

// The threads given to each tile: a power of two.
SRDW_INLINE int threads_per_tile(const HashBlocks& op) {
  int width = 1;
  while (width < kThreads && width < chunks_in(op.longest)) width *= 2;
  return width;
}

// Reads 1 to 64 bytes, padded with zeros.
template <Input kInput>
__device__ __forceinline__ void load_message(uint32_t (&message)[16], const char* data, int bytes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  if (bytes == 64 && address % 16 == 0) {
    SRDW_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint4* packet = reinterpret_cast<const uint4*>(data) + i;
      const uint4 four = kInput == Input::kJustWritten ? *packet : __ldg(packet);
      message[4 * i] = four.x, message[4 * i + 1] = four.y, message[4 * i + 2] = four.z, message[4 * i + 3] = four.w;
    }
  } else if ((address | bytes) % 4 == 0) {
    SRDW_UNROLL
    for (int i = 0; i < 16; ++i) message[i] = 4 * i < bytes ? reinterpret_cast<const uint32_t*>(data)[i] : 0;
  } else {
    SRDW_UNROLL
    for (int i = 0; i < 16; ++i) {
      message[i] = 0;
      for (int b = 0; b < 4 && 4 * i + b < bytes; ++b) message[i] |= uint32_t(uint8_t(data[4 * i + b])) << 8 * b;
    }
  }
}

template <Input kInput>
__device__ __forceinline__ void hash_chunk(uint32_t (&chain)[8], const HashBlocks& op, const Tile& tile,
                                           const Run& cleared, int64_t chunk, int64_t tile_bytes) {
  const int64_t from = chunk * kChunkBytes;
  const int length = int(smaller<int64_t>(kChunkBytes, tile_bytes - from));
  const uint32_t last_flags = kChunkEnd | (tile_bytes <= kChunkBytes ? kRoot : 0u);
  SRDW_UNROLL
  for (int i = 0; i < 8; ++i) chain[i] = op.key[i];
  for (int at = 0; at < length; at += 64) {
    const int bytes = smaller(64, length - at);
    uint32_t message[16];
    load_message<kInput>(message, tile.data + from + at, bytes);
    if (kInput == Input::kCleared && touches(cleared, *tile.span, from + at, bytes)) {
      uint32_t copy[16];  // indexed at run time, so kept apart from the registers
      SRDW_UNROLL
      for (int i = 0; i < 16; ++i) copy[i] = message[i];
      clear_low_bits(cleared, *tile.span, reinterpret_cast<char*>(copy), from + at, bytes);
      SRDW_UNROLL
      for (int i = 0; i < 16; ++i) message[i] = copy[i];
    }
    compress<Rotate>(chain, message, uint32_t(chunk), uint32_t(bytes),
                     op.flags | (at ? 0u : kChunkStart) | (at + 64 >= length ? last_flags : 0u));
  }
}

// Every thread of the block must call it. One of them calls done(index, digest) for each of its tiles.
template <Input kInput, class Done>
__device__ __forceinline__ void hash_tiles(const Table& table, const HashBlocks& op, Done done) {
  __shared__ uint32_t nodes[8][kThreads + 1];
  __shared__ int64_t chunk_counts[kThreads];
  __shared__ SubtreeStack stack;
  const int width = threads_per_tile(op), slots = kThreads / width, thread = threadIdx.x;
  const int slot = thread / width, place = thread % width;
  const int64_t index = int64_t(blockIdx.x) * slots + slot;
  const bool active = index < table.tile_count;
  const Tile tile = active ? table.tile(index) : Tile{};
  const Run cleared = kInput == Input::kCleared && active ? op.cleared[index] : Run{};
  const int64_t bytes = active ? tile.count * item_bytes(tile.span->dtype) : 0, chunks = chunks_in(bytes);
  if (place == 0) chunk_counts[slot] = chunks;
  // A tile that needs several rounds is alone in its block, so all threads agree on the count.
  const int64_t rounds = slots > 1 ? 1 : (chunks + kThreads - 1) / kThreads;
  uint32_t chain[8];
  for (int64_t round = 0; round < rounds; ++round) {
    if (round * kThreads + place < chunks) {
      hash_chunk<kInput>(chain, op, tile, cleared, round * kThreads + place, bytes);
      SRDW_UNROLL
      for (int i = 0; i < 8; ++i) nodes[i][thread] = chain[i];
    }
    // Each level of the trees is packed into the block's first threads, so that whole warps idle.
    for (int pairs = width / 2, span = 1; pairs; pairs /= 2, span *= 2) {
      __syncthreads();
      if (thread >= slots * pairs) continue;
      const int owner = thread / pairs, left = thread % pairs * 2 * span, at = width * owner + left;
      if (round * kThreads + left + span >= chunk_counts[owner]) continue;
      uint32_t message[16];
      SRDW_UNROLL
      for (int i = 0; i < 8; ++i) chain[i] = op.key[i], message[i] = nodes[i][at], message[8 + i] = nodes[i][at + span];
      compress<Rotate>(chain, message, 0u, 64u, op.flags | kParent | (2 * span >= chunk_counts[owner] ? kRoot : 0u));
      SRDW_UNROLL
      for (int i = 0; i < 8; ++i) nodes[i][at] = chain[i];
    }
    __syncthreads();
    if (!active || place) continue;
    SRDW_UNROLL
    for (int i = 0; i < 8; ++i) chain[i] = nodes[i][thread];
    if (rounds > 1) {
      stack.push(op, chain, round, round + 1 == rounds);
      SRDW_UNROLL
      for (int i = 0; i < 8; ++i) chain[i] = stack.chains[0][i];
    }
    if (round + 1 == rounds) done(index, chain);
  }
}

}  // namespace srdw::SRDW_BACKEND
