// Compares the float32 digit arithmetic with the float64 that defines the format, for each decimal and each digit.
// docs/development/kernels.md has the command. An argument n tries only one in n of the float32 patterns that are tried in bulk.
#include <cstdio>
#include <cstdlib>

#include "cpu/clear_weights.h"

using namespace srdw;
using namespace srdw::SRDW_BACKEND;

namespace {

constexpr int kBatch = 1024;

struct Tally {
  int64_t tried = 0, wrong = 0, quick = 0, clear = 0;
};

// What the kernels call on one weight: the answer, the refusal and the reading.
template <class F>
void try_one(const Digits& digits, uint32_t weight, bool bit, Tally& tally) {
  Digits slow = digits;
  slow.single.limit = 0;
  const uint32_t magnitude = weight & F::kMagnitude;
  const bool holds = slow.holds<F>(weight, bit);
  ++tally.tried;
  tally.wrong += holds != (magnitude < digits.safe<F>() || digits.holds<F>(weight, bit));
  tally.wrong += holds && digits.marked<F>(weight, bit) != digits.write<F>(weight, bit);
  tally.wrong += magnitude < digits.quick_limit<F>() && digits.read_quickly<F>(weight) != digits.read<F>(weight);
}

// Both float32 methods, wherever they have no doubt. A lane alone has the least margin, so it doubts the fewest.
void try_many(const Digits digits, uint32_t from, uint32_t end, uint32_t step, bool bit, Tally& tally) {
  const uint32_t limit = digits.quick_limit<Float32>();
  uint8_t bits[kWidth];
  memset(bits, bit, kWidth);
  for (; from < end; from += kBatch * step) {
    uint32_t right[kBatch];
    int wrong = 0, quick = 0;
#pragma omp simd
    for (uint32_t i = 0; i < kBatch; ++i) right[i] = digits.write<Float32>(from + i * step, bit);
#pragma omp simd reduction(+ : wrong, quick)
    for (uint32_t i = 0; i < kBatch; ++i) {
      uint32_t doubt = from + i * step >= limit;
      const uint32_t answer = digits.write_quickly<Float32>(from + i * step, bit, doubt);
      quick += !doubt, wrong += !doubt & (answer != right[i]);
    }
    Integers clear = {}, unequal = {};
    for (uint32_t i = 0; limit && i < kBatch; i += kWidth) {
      Words weights = from + (i + lane_numbers()) * step, before;
      ClearWeights<1> lanes(digits, reinterpret_cast<char*>(&weights), bits);
      if (!any(Words(lanes.doubt == 0))) continue;
      lanes.write(digits, reinterpret_cast<char*>(&weights), reinterpret_cast<char*>(&before));
      clear -= lanes.doubt == 0, unequal -= (lanes.doubt == 0) & (weights != load<Words>(right + i));
    }
    for (int lane = 0; lane < kWidth; ++lane) tally.clear += clear[lane], wrong += unequal[lane];
    tally.tried += kBatch, tally.wrong += wrong, tally.quick += quick;
  }
}

void try_reading(const Digits digits, uint32_t from, uint32_t step, Tally& tally) {
  const uint32_t limit = digits.quick_limit<Float32>(), count = limit > from ? (limit - from) / step : 0;
  int wrong = 0;
#pragma omp simd reduction(+ : wrong)
  for (uint32_t i = 0; i < count; ++i)
    wrong += digits.read_quickly<Float32>(from + i * step) != digits.read<Float32>(from + i * step);
  tally.wrong += wrong;
}

}  // namespace

int main(int count, char** arguments) {
  static_assert(kHasFma, "the float32 methods need fused multiply-adds");
  const uint32_t step = count > 1 ? atoi(arguments[1]) : 1;
  int64_t wrong = 0;
  double scale = 1;
  for (int decimal = 1; decimal <= 12; ++decimal) {
    Tally tally;
    scale *= 10;
    const auto units = [&](double amount) { return Float32::narrow(float(amount / scale)); };
    for (int digit = 0; digit < 10; ++digit) {
      const bool bit = (digit + decimal) % 2;
      const double other = (digit + 1 + decimal % 9) % 10;
      const Digits digits = {scale, 1 / scale, bit ? other : digit, bit ? digit : other};
      for (uint32_t weight = 0; weight < 1 << 16; ++weight)
        try_one<BFloat16>(digits, weight, bit, tally), try_one<Float16>(digits, weight, bit, tally);
      for (uint64_t weight = digit; weight >> 32 == 0; weight += 16411) try_one<Float32>(digits, weight, bit, tally);
      for (uint32_t near = 0; near < 8192; ++near)
        for (const uint32_t edge : {4096u, digits.safe<Float32>(), units(0x1p22), Float32::kInfinity})
          try_one<Float32>(digits, edge - 4096 + near, bit, tally);
      if (!digits.quick_limit<Float32>()) continue;
      try_many(digits, 0, units(0x1p-32), 61 * step, bit, tally);
      try_many(digits, units(0x1p-32), units(0x1p23), step, bit, tally);
      try_many(digits, units(0x1p23), Float32::kSign - kBatch * 1021, 1021, bit, tally);
      if (digit == decimal % 10) try_reading(digits, units(0.5), step, tally);
    }
    printf("decimal %d: %ld wrong of %ld; in bulk, %ld were sure and %ld clear\n", decimal, tally.wrong, tally.tried,
           tally.quick, tally.clear);
    fflush(stdout);
    wrong += tally.wrong;
  }
  return wrong != 0;
}
