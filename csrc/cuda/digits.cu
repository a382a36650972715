#include "core/digits.h"

#include "cuda/traverse.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

__global__ void __launch_bounds__(kThreads) check_digits(Table table, CheckDigits op) {
  const Tile tile = table.tile(blockIdx.x);
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    const auto safe = op.digits.safe<F>();
    bool doubtful = false;
    for_each_element<F, false>(tile, [&](auto& weight, int) { doubtful |= (weight & F::kMagnitude) >= safe; });
    if (!__syncthreads_or(doubtful)) return;
    const uint8_t* bits = op.bits.of(tile);
    for (int i = threadIdx.x; i < tile.count; i += kThreads) {
      const auto weight = F::load(tile.data, i);
      if ((weight & F::kMagnitude) >= safe && !op.digits.holds<F>(weight, bits[i])) op.refused.append(tile.first() + i);
    }
  });
}

__global__ void __launch_bounds__(kThreads, 3) embed_digits(Table table, EmbedDigits op) {
  if (*op.refused) return;
  // Last tile first: the check has just left the end of the model in the L2 cache.
  const Tile tile = table.tile(table.tile_count - 1 - blockIdx.x);
  const uint8_t* bits = op.bits.of(tile);
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    for_each_element<F, true>(tile,
                              [&](auto& weight, int i) { weight = op.digits.marked<F>(weight, __ldg(bits + i)); });
  });
}

__global__ void __launch_bounds__(kThreads) extract_digits(Table table, ExtractDigits op) {
  const Tile tile = table.tile(blockIdx.x);
  uint8_t* bits = op.bits + tile.first() - table.spans[0].first;
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    const auto limit = op.digits.quick_limit<F>();
    map_to_bytes<F, false>(tile, bits, [&](auto& weight, int) {
      return (weight & F::kMagnitude) < limit ? op.digits.read_quickly<F>(weight) : op.digits.read<F>(weight);
    });
  });
}

}  // namespace

template <>
void run(const Launch& launch, const CheckDigits& op) {
  start(check_digits, launch, launch.table.tile_count, op);
}

template <>
void run(const Launch& launch, const EmbedDigits& op) {
  start(embed_digits, launch, launch.table.tile_count, op);
}

template <>
void run(const Launch& launch, const ExtractDigits& op) {
  start(extract_digits, launch, launch.table.tile_count, op);
}

}  // namespace srdw::SRDW_BACKEND
