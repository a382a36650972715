#include "core/dequantise.h"

#include "cpu/traverse.h"
#include "cpu/vectors.h"

namespace srdw::SRDW_BACKEND {
namespace {

using Bytes = const uint8_t* __restrict;
using Out = float* __restrict;

SRDW_INLINE float half(Bytes at) { return value_of<Float16>(Float16::load(reinterpret_cast<const char*>(at), 0)); }

template <int kCount, class Value>
SRDW_INLINE void fill(Out out, Value value) {
#pragma omp simd
  for (int i = 0; i < kCount; ++i) out[i] = value(i);
}

// The 32 codes of a small block: the low halves of 16 bytes and then the high ones, with a fifth bit from `tops`.
template <class Value>
SRDW_INLINE void small_block(Bytes codes, uint32_t tops, Out out, Value value) {
  static constexpr uint32_t kBit[16] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  fill<16>(out, [&](int i) { return value((codes[i] & 15) | (tops & kBit[i] ? 16 : 0)); });
  fill<16>(out + 16, [&](int i) { return value(codes[i] >> 4 | (tops >> 16 & kBit[i] ? 16 : 0)); });
}

SRDW_INLINE uint32_t word(Bytes at) { return Float32::load(reinterpret_cast<const char*>(at), 0); }

SRDW_INLINE void uneven_block(Bytes codes, float step, Out out) {
  static constexpr float kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  for (int i = 0; i < 16; ++i) out[i] = step * kLevels[codes[i] & 15], out[i + 16] = step * kLevels[codes[i] >> 4];
}

SRDW_INLINE void q4_0(Bytes block, Out out) {
  small_block(block + 2, 0, out, [step = half(block)](int code) { return step * float(code - 8); });
}

SRDW_INLINE void q4_1(Bytes block, Out out) {
  const float step = half(block), least = half(block + 2);
  small_block(block + 4, 0, out, [=](int code) { return step * float(code) + least; });
}

SRDW_INLINE void q5_0(Bytes block, Out out) {
  small_block(block + 6, word(block + 2), out, [step = half(block)](int code) { return step * float(code - 16); });
}

SRDW_INLINE void q5_1(Bytes block, Out out) {
  const float step = half(block), least = half(block + 2);
  small_block(block + 8, word(block + 4), out, [=](int code) { return step * float(code) + least; });
}

SRDW_INLINE void q8_0(Bytes block, Out out) {
  fill<32>(out, [&, step = half(block)](int i) { return step * float(int8_t(block[2 + i])); });
}

SRDW_INLINE void q2_k(Bytes block, Out out) {
  const float steps = half(block + 80), drops = half(block + 82);
  for (int part = 0; part < 16; ++part) {
    const float step = steps * float(block[part] & 15), drop = drops * float(block[part] >> 4);
    Bytes codes = block + 16 + part / 8 * 32 + part % 2 * 16;
    fill<16>(out + 16 * part, [&](int i) { return step * float(codes[i] >> (part & 6) & 3) - drop; });
  }
}

SRDW_INLINE void q3_k(Bytes block, Out out) {
  const float steps = half(block + 108);
  for (int part = 0; part < 16; ++part) {
    const int low = block[96 + part % 8] >> part / 8 * 4 & 15, high = block[104 + part % 4] >> part / 4 * 2 & 3;
    const float step = steps * float((low | high << 4) - 32);
    Bytes tops = block + part % 2 * 16;
    Bytes codes = block + 32 + part / 8 * 32 + part % 2 * 16;
    fill<16>(out + 16 * part,
             [&](int i) { return step * float(((codes[i] >> (part & 6) & 3) | (tops[i] >> part / 2 & 1) << 2) - 4); });
  }
}

// Q4_K, and Q5_K with its fifth bits. Twelve bytes hold eight 6-bit steps and as many drops.
template <bool kFive>
SRDW_INLINE void q45_k(Bytes block, Out out) {
  const float steps = half(block), drops = half(block + 2);
  for (int part = 0; part < 8; ++part) {
    Bytes own = block + 4 + part % 4;
    const float step = steps * float(part < 4 ? own[0] & 63 : (own[8] & 15) | own[0] >> 6 << 4);
    const float drop = drops * float(part < 4 ? own[4] & 63 : own[8] >> 4 | own[4] >> 6 << 4);
    Bytes codes = block + (kFive ? 48 : 16) + part / 2 * 32;
    fill<32>(out + 32 * part, [&](int i) {
      return step * float((codes[i] >> part % 2 * 4 & 15) | (kFive ? (block[16 + i] >> part & 1) << 4 : 0)) - drop;
    });
  }
}

SRDW_INLINE void q6_k(Bytes block, Out out) {
  const float steps = half(block + 208);
  for (int part = 0; part < 16; ++part) {
    const float step = steps * float(int8_t(block[192 + part]));
    Bytes lows = block + part / 8 * 64 + part % 4 * 16;
    Bytes highs = block + 128 + part / 8 * 32 + part % 2 * 16;
    fill<16>(out + 16 * part, [&](int i) {
      return step * float(((lows[i] >> (part & 4) & 15) | (highs[i] >> (part & 6) & 3) << 4) - 32);
    });
  }
}

SRDW_INLINE void iq4_nl(Bytes block, Out out) { uneven_block(block + 2, half(block), out); }

SRDW_INLINE void iq4_xs(Bytes block, Out out) {
  for (int part = 0; part < 8; ++part) {
    const int low = block[4 + part / 2] >> part % 2 * 4 & 15, high = block[2 + part / 4] >> part % 4 * 2 & 3;
    uneven_block(block + 8 + 16 * part, half(block) * float((low | high << 4) - 32), out + 32 * part);
  }
}

template <int kWeights, int kBytes, void (*kBlock)(Bytes, Out)>
void each_block(const Launch& launch, const DequantiseBlocks& op) {
  in_parallel(sized(launch, op.count * kWeights, 1 << 20), op.count, 4096, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) kBlock(op.blocks + at * kBytes, op.weights + at * kWeights);
  });
}

template <int kPerByte>
SRDW_INLINE void look_up(Bytes codes, const float* __restrict levels, int64_t columns, Out out) {
  const int64_t whole = columns / kPerByte;
  for (int64_t at = 0; at < whole; ++at) memcpy(out + at * kPerByte, levels + codes[at] * kPerByte, 4 * kPerByte);
  for (int at = 0; at < columns % kPerByte; ++at) out[whole * kPerByte + at] = levels[codes[whole] * kPerByte + at];
}

void one_row(const DequantiseGroups& op, int64_t row) {
  Bytes codes = op.codes + row * ((op.columns + op.per_byte - 1) / op.per_byte);
  Out out = op.weights + row * op.columns;
  if (op.per_byte == 1) look_up<1>(codes, op.levels, op.columns, out);
  else if (op.per_byte == 2) look_up<2>(codes, op.levels, op.columns, out);
  else look_up<4>(codes, op.levels, op.columns, out);
  const float *steps = op.steps + row * op.groups, *offsets = op.offsets + row * op.groups;
  if (op.owners) {
    for (int64_t at = 0; at < op.columns; ++at) out[at] = out[at] * steps[op.owners[at]] + offsets[op.owners[at]];
    return;
  }
  for (int64_t group = 0; group < op.groups; ++group) {
    const float step = steps[group], offset = offsets[group];
    const int64_t end = smaller(op.columns, (group + 1) * op.run);
#pragma omp simd
    for (int64_t at = group * op.run; at < end; ++at) out[at] = out[at] * step + offset;
  }
}

// The usual 4-bit layouts, in one pass: both halves of a byte have the same 16 levels, and groups are whole vectors.
bool in_nibbles([[maybe_unused]] const Launch& launch, [[maybe_unused]] const DequantiseGroups& op) {
#ifdef __AVX2__
  if (op.per_byte != 2 || op.owners || op.run % 8 || op.columns % op.run) return false;
  for (const bool high_first : {false, true}) {
    float levels[16];
    for (int code = 0; code < 16; ++code) levels[code] = op.levels[2 * code + high_first];
    bool fits = true;
    for (int byte = 0; byte < 256; ++byte)
      fits &= op.levels[2 * byte + high_first] == levels[byte & 15] &&
              op.levels[2 * byte + !high_first] == levels[byte >> 4];
    if (!fits) continue;
    in_parallel(launch, op.rows * op.groups, 4096, [&](int64_t begin, int64_t end) {
      const DequantiseGroups own = op;
      for (int64_t at = begin; at < end; ++at)
        look_up_nibbles(own.codes + at * own.run / 2, high_first, levels, own.steps[at], own.offsets[at], own.run,
                        own.weights + at * own.run);
    });
    return true;
  }
#endif
  return false;
}

}  // namespace

template <>
void run(const Launch& launch, const DequantiseBlocks& op) {
  switch (op.type) {
    case 2: return each_block<32, 18, q4_0>(launch, op);
    case 3: return each_block<32, 20, q4_1>(launch, op);
    case 6: return each_block<32, 22, q5_0>(launch, op);
    case 7: return each_block<32, 24, q5_1>(launch, op);
    case 8: return each_block<32, 34, q8_0>(launch, op);
    case 10: return each_block<256, 84, q2_k>(launch, op);
    case 11: return each_block<256, 110, q3_k>(launch, op);
    case 12: return each_block<256, 144, q45_k<false>>(launch, op);
    case 13: return each_block<256, 176, q45_k<true>>(launch, op);
    case 14: return each_block<256, 210, q6_k>(launch, op);
    case 20: return each_block<32, 18, iq4_nl>(launch, op);
    case 23: return each_block<256, 136, iq4_xs>(launch, op);
  }
}

template <>
void run(const Launch& launch, const DequantiseGroups& op) {
  const Launch own = sized(launch, op.rows * op.columns, 1 << 20);
  if (in_nibbles(own, op)) return;
  in_parallel(own, op.rows, 64, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) one_row(op, row);
  });
}

}  // namespace srdw::SRDW_BACKEND
