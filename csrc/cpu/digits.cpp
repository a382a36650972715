#include "core/digits.h"

#include "cpu/magnitudes.h"

namespace srdw::SRDW_BACKEND {

template <>
void run(const Launch& launch, const CheckDigits& op) {
  for_each_tile(launch, [&](auto format, const Tile tile) {
    using F = decltype(format);
    const uint8_t* bits = op.bits.of(tile);
    FoundBuffer refused(op.refused);
    const auto doubtful = [safe = op.digits.safe<F>()](const char* group, uint64_t) SRDW_LAMBDA { return at_least<F>(group, safe); };
    for_each_hit<F>(tile.data, tile.count, doubtful, [&](int64_t i) {
      if (!op.digits.holds<F>(F::load(tile.data, i), bits[i])) refused.append(tile.first() + i);
    });
  });
}

template <>
void run(const Launch& launch, const EmbedDigits& op) {
  if (*op.refused) return;
  for_each_tile(launch, [&](auto format, const Tile tile) {
    using F = decltype(format);
    const Digits digits = op.digits;
    const uint8_t* bits = op.bits.of(tile);
    for_each_piece<F>(tile, [=](int64_t begin, int64_t end) SRDW_LAMBDA {
#pragma omp simd
      for (int64_t i = begin; i < end; ++i) F::store(tile.data, i, digits.write<F>(F::load(tile.data, i), bits[i]));
    });
  });
}

template <>
void run(const Launch& launch, const ExtractDigits& op) {
  for_each_tile(launch, [&](auto format, const Tile tile) {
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
