#include "core/digits.h"

#include "cpu/clear_weights.h"
#include "cpu/magnitudes.h"

namespace srdw::SRDW_BACKEND {
namespace {

// What Digits::write gives for each 16-bit pattern and each bit, if the launch has enough weights of F to repay it.
template <class F>
class Answers {
 public:
  Answers(const Launch& launch, const Digits digits) {
    int64_t count = 0;
    for (int64_t i = 0; i < launch.table.span_count; ++i)
      count += launch.table.spans[i].dtype == F::kType ? launch.table.spans[i].count : 0;
    if (count < 1 << 19) return;
    uint16_t* answers = answers_ = new uint16_t[2 << 16];
    for (int bit = 0; bit < 2; ++bit, answers += 1 << 16) {
#pragma omp simd
      for (uint32_t magnitude = 0; magnitude < F::kSign; ++magnitude) {
        const uint16_t answer = uint16_t(digits.write<F>(magnitude, bit));
        answers[magnitude] = answer, answers[magnitude + F::kSign] = answer | F::kSign;
      }
    }
  }
  Answers(const Answers&) = delete;
  ~Answers() { delete[] answers_; }
  const uint16_t* get() const { return answers_; }

 private:
  uint16_t* answers_ = nullptr;
};

// The places are worked out in vectors, and the look-ups one by one: gather instructions are slower.
SRDW_INLINE void look_up(const uint16_t* answers, char* data, const uint8_t* bits, int64_t count) {
  uint32_t places[kPiece];
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) places[i] = BFloat16::load(data, i) | uint32_t(bits[i]) << 16;
  const volatile uint16_t* one_by_one = answers;
  SRDW_UNROLL
  for (int64_t i = 0; i < count; ++i) BFloat16::store(data, i, one_by_one[places[i]]);
}

// Marks a whole piece. Returns false, and leaves the weights as they were, unless all are clear.
SRDW_INLINE bool write_if_clear(const Digits& digits, char* data, const uint8_t* bits) {
  ClearWeights<kPiece / kWidth> weights(digits, data, bits);
  if (any(weights.doubt)) return false;
  alignas(64) char before[4 * kPiece];
  weights.write(digits, data, before);
  if (any(weights.doubt)) memcpy(data, before, sizeof before);
  return !any(weights.doubt);
}

// Returns false, and leaves the weights as they were, if any of them needs float64.
template <class F>
SRDW_INLINE bool write_quickly(const Digits& digits, char* data, const uint8_t* bits, int64_t count) {
  if (largest_magnitude<F>(data, count) >= digits.quick_limit<F>()) return false;
  typename F::Bits before[kPiece];
  uint32_t doubt = 0;
#pragma omp simd reduction(| : doubt)
  for (int64_t i = 0; i < count; ++i)
    F::store(data, i, digits.write_quickly<F>(before[i] = F::load(data, i), bits[i], doubt));
  if (doubt) memcpy(data, before, count * sizeof *before);
  return !doubt;
}

}  // namespace

template <>
void run(const Launch& launch, const CheckDigits& op) {
  for_each_tile(sized(launch), [&](auto format, const Tile tile) {
    using F = decltype(format);
    if (all_below<F>(tile, op.digits.safe<F>())) return;
    const uint8_t* bits = op.bits.of(tile);
    FoundBuffer refused(op.refused);
    const auto doubtful = [safe = op.digits.safe<F>()](const char* group, uint64_t)
                              SRDW_LAMBDA { return at_least<F>(group, safe); };
    for_each_hit<F>(tile.data, tile.count, doubtful, [&](int64_t i) {
      if (!op.digits.holds<F>(F::load(tile.data, i), bits[i])) refused.append(tile.first() + i);
    });
  });
}

template <>
void run(const Launch& launch, const EmbedDigits& op) {
  if (*op.refused) return;
  const Answers<BFloat16> for_bfloat16(launch, op.digits);
  const Answers<Float16> for_float16(launch, op.digits);
  for_each_tile(sized(launch), [&](auto format, const Tile tile) {
    using F = decltype(format);
    const Digits digits = op.digits;
    const uint8_t* bits = op.bits.of(tile);
    const uint16_t* answers = F::kType == kBFloat16  ? for_bfloat16.get()
                              : F::kType == kFloat16 ? for_float16.get()
                                                     : nullptr;
    const bool quick = digits.quick_limit<F>();
    for_each_piece<F>(tile, [=](int64_t begin, int64_t end) SRDW_LAMBDA {
      char* data = tile.data + begin * sizeof(typename F::Bits);
      if (answers) return look_up(answers, data, bits + begin, end - begin);
      if (quick && F::kType == kFloat32 && end - begin == kPiece && write_if_clear(digits, data, bits + begin)) return;
      if (quick && write_quickly<F>(digits, data, bits + begin, end - begin)) return;
#pragma omp simd
      for (int64_t i = begin; i < end; ++i) F::store(tile.data, i, digits.write<F>(F::load(tile.data, i), bits[i]));
    });
  });
}

template <>
void run(const Launch& launch, const ExtractDigits& op) {
  for_each_tile(sized(launch), [&](auto format, const Tile tile) {
    using F = decltype(format);
    const Digits digits = op.digits;
    const auto limit = digits.quick_limit<F>();
    uint8_t* bits = op.bits + (tile.first() - launch.table.spans[0].first);
    for_each_piece<F>(tile, [=](int64_t begin, int64_t end) SRDW_LAMBDA {
      if (limit && largest_magnitude<F>(tile.data + begin * sizeof(typename F::Bits), end - begin) < limit) {
#pragma omp simd
        for (int64_t i = begin; i < end; ++i) bits[i] = digits.read_quickly<F>(F::load(tile.data, i));
      } else {
#pragma omp simd
        for (int64_t i = begin; i < end; ++i) bits[i] = digits.read<F>(F::load(tile.data, i));
      }
    });
  });
}

}  // namespace srdw::SRDW_BACKEND
