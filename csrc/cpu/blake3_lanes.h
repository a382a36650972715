// BLAKE3 on a vector of independent inputs: each lane hashes one chunk or one parent node.
#pragma once

#include <utility>

#include "core/hash_blocks.h"

namespace srdw::SRDW_BACKEND {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

typedef uint32_t Vector __attribute__((vector_size(4 * kWidth)));
typedef uint8_t ByteVector __attribute__((vector_size(4 * kWidth)));

#ifdef __clang__
#define SRDW_SHUFFLE(Type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SRDW_SHUFFLE(Type, a, b, ...) __builtin_shuffle(a, b, Type{__VA_ARGS__})
#endif

struct Rotate {
  template <int kBytes, int... i>
  static SRDW_INLINE Vector by_bytes(Vector word, std::integer_sequence<int, i...>) {
    return Vector(SRDW_SHUFFLE(ByteVector, ByteVector(word), ByteVector(word), (i / 4 * 4 + (i + kBytes) % 4)...));
  }
  // AVX2 has no rotation, but a byte shuffle is one instruction.
  template <int kBy>
  static SRDW_INLINE Vector right(Vector word) {
    if constexpr (kWidth == 8 && kBy % 8 == 0) return by_bytes<kBy / 8>(word, std::make_integer_sequence<int, 4 * kWidth>());
    else return RotateByShifts::right<kBy>(word);
  }
};

// Transposes kWidth x kWidth words by swapping ever larger squares across the diagonal.
template <int kStep, int... i>
SRDW_INLINE void transpose(Vector* rows, std::integer_sequence<int, i...> lanes) {
  SRDW_UNROLL for (int row = 0; row < kWidth; ++row) {
    if (row & kStep) continue;
    const Vector a = rows[row], b = rows[row + kStep];
    rows[row] = SRDW_SHUFFLE(Vector, a, b, (i & kStep ? kWidth + i - kStep : i)...);
    rows[row + kStep] = SRDW_SHUFFLE(Vector, a, b, (i & kStep ? kWidth + i : i + kStep)...);
  }
  if constexpr (2 * kStep < kWidth) transpose<2 * kStep>(rows, lanes);
}

// Collects inputs and hashes them whenever every lane has one.
class Lanes {
 public:
  Lanes(const HashBlocks& op, uint32_t flags, uint32_t first_flags, uint32_t last_flags)
      : op_(op), flags_(op.flags | flags), first_flags_(first_flags), last_flags_(last_flags) {}

  // Room for the next input, if it must be padded or edited first.
  char* scratch() { return scratch_[count_]; }

  // `data` is readable, and zero, from `bytes` up to the next multiple of 64. `ahead` is fetched into the cache.
  void add(const char* data, const char* ahead, uint32_t bytes, uint32_t counter, bool root, uint32_t* chain) {
    data_[count_] = data, ahead_[count_] = ahead, chains_[count_] = chain;
    bytes_[count_] = bytes, counters_[count_] = counter, ends_[count_] = last_flags_ | (root ? kRoot : 0u);
    if (++count_ == kWidth) flush();
  }

  void flush() {
    if (!count_) return;
    uint32_t shortest = kChunkBytes, longest = 0;
    for (int lane = 0; lane < kWidth; ++lane) {
      if (lane >= count_) data_[lane] = data_[0], ahead_[lane] = ahead_[0], bytes_[lane] = bytes_[0];
      shortest = smaller<uint32_t>(shortest, bytes_[lane]), longest = larger<uint32_t>(longest, bytes_[lane]);
    }
    Vector chain[16] = {};
    auto& state = reinterpret_cast<Vector(&)[8]>(chain);
    for (int i = 0; i < 8; ++i) state[i] = Vector{} + op_.key[i];
    if (shortest == longest) absorb<false>(state, longest);
    else absorb<true>(state, longest);
    for (int part = 0; part < 8; part += kWidth) {
      transpose<1>(chain + part, std::make_integer_sequence<int, kWidth>());
      for (int lane = 0; lane < count_; ++lane) memcpy(chains_[lane] + part, chain + part + lane, 4 * smaller(kWidth, 8));
    }
    count_ = 0;
  }

 private:
  template <bool kRagged>
  SRDW_INLINE void absorb(Vector (&chain)[8], uint32_t longest) {
    for (uint32_t at = 0; at < longest; at += 64) {
      Vector message[16], next[8];
      SRDW_UNROLL for (int part = 0; part < 16; part += kWidth) {
        SRDW_UNROLL for (int lane = 0; lane < kWidth; ++lane)
          memcpy(message + part + lane, data_[lane] + (kRagged && at >= bytes_[lane] ? 0 : at) + 4 * part, sizeof(Vector));
        transpose<1>(message + part, std::make_integer_sequence<int, kWidth>());
      }
      SRDW_UNROLL for (int lane = 0; lane < kWidth; ++lane) __builtin_prefetch(ahead_[lane] + at);
      const auto last = bytes_ <= at + 64;
      const Vector flags = (last ? ends_ : Vector{}) | flags_ | (at ? 0 : first_flags_);
      SRDW_UNROLL for (int i = 0; i < 8; ++i) next[i] = chain[i];
      compress<Rotate>(next, message, counters_, last ? bytes_ - at : Vector{} + 64, flags);
      SRDW_UNROLL for (int i = 0; i < 8; ++i) chain[i] = kRagged ? (bytes_ > at ? next[i] : chain[i]) : next[i];
    }
  }

  const HashBlocks& op_;
  const uint32_t flags_, first_flags_, last_flags_;
  int count_ = 0;
  Vector bytes_{}, counters_{}, ends_{};
  const char* data_[kWidth];
  const char* ahead_[kWidth];
  uint32_t* chains_[kWidth];
  alignas(64) char scratch_[kWidth][kChunkBytes];
};

}  // namespace srdw::SRDW_BACKEND
