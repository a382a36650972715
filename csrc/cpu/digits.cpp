#include "core/digits.h"

#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {

template <>
void run(const Launch& launch, const CheckDigits& op) {
  for_each_tile(launch, [&](auto format, const Tile tile) {
    using F = decltype(format);
    const auto safe = op.digits.safe<F>();
    if (largest_magnitude<F>(tile.data, tile.count) < safe) return;
    const uint8_t* bits = op.bits.of(tile);
    FoundBuffer refused(op.refused);
    for_each_hit(
        tile.count, [&](int64_t i) SRDW_LAMBDA { return (F::load(tile.data, i) & F::kMagnitude) >= safe; },
        [&](int64_t i) {
          if (!op.digits.holds<F>(F::load(tile.data, i), bits[i])) refused.append(tile.first() + i);
        });
  });
}

template <>
void run(const Launch& launch, const EmbedDigits& op) {
  for_each_tile(launch, [&](auto format, const Tile tile) {
    using F = decltype(format);
    const Digits digits = op.digits;
    const uint8_t* bits = op.bits.of(tile);
#pragma omp simd
    for (int64_t i = 0; i < tile.count; ++i) F::store(tile.data, i, digits.write<F>(F::load(tile.data, i), bits[i]));
  });
}

template <>
void run(const Launch& launch, const ExtractDigits& op) {
  for_each_tile(launch, [&](auto format, const Tile tile) {
    using F = decltype(format);
    const Digits digits = op.digits;
    uint8_t* bits = op.bits + tile.first() - launch.table.spans[0].first;
#pragma omp simd
    for (int64_t i = 0; i < tile.count; ++i) bits[i] = digits.read<F>(F::load(tile.data, i));
  });
}

}  // namespace srdw::SRDW_BACKEND
