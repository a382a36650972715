#include "core/masked_step.h"

#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {
namespace {

template <class F, class Rule>
void step_consecutive(const MaskedTile<F, Rule> tile, int64_t count) {
  constexpr int kRun = 64, kSize = sizeof(typename F::Bits), kStateSize = sizeof(typename F::Real);
  for (int64_t base = 0; base < count; base += kRun) {
    const int64_t first = tile.start + base, end = smaller(count, base + kRun);
    if (kSize == 2) {  // wider formats are quicker with the hardware's prefetch alone
      fetch_ahead(tile.weights + first * kSize, kRun * kSize),
          fetch_ahead(tile.gradients + first * kSize, kRun * kSize);
      for (int state = 0; state < Rule::kStates; ++state) fetch_ahead(tile.states[state] + first, kRun * kStateSize);
    }
#pragma omp simd
    for (int64_t i = base; i < end; ++i) {
      const int64_t at = tile.start + i;
      const auto gradient = value_of<F>(F::load(tile.gradients, at));
      F::store(tile.weights, at,
               tile.step(i, F::load(tile.weights, at), gradient, tile.template load<0>(i), tile.template load<1>(i)));
    }
  }
}

// Gathers, steps and scatters in separate loops: the first keeps many cache misses in flight, the second vectorises.
template <class F, class Rule>
void step_scattered(const MaskedTile<F, Rule> tile, int64_t count) {
  constexpr int kBatch = 128;
  for (int64_t base = 0; base < count; base += kBatch) {
    const int length = int(smaller<int64_t>(kBatch, count - base));
    typename F::Word weights[kBatch], patterns[kBatch];
    typename F::Real gradients[kBatch];
    if (tile.packed) {
      for (int i = 0; i < length; ++i) weights[i] = F::load(tile.weights, tile.offset(base + i));
      for (int i = 0; i < length; ++i) gradients[i] = tile.packed_gradient(base + i);
    } else {
      for (int i = 0; i < length; ++i) {
        const int64_t at = tile.offset(base + i);
        weights[i] = F::load(tile.weights, at), patterns[i] = F::load(tile.gradients, at);
      }
      for (int i = 0; i < length; ++i) gradients[i] = value_of<F>(patterns[i]);
    }
#pragma omp simd
    for (int64_t i = 0; i < length; ++i)
      weights[i] = tile.step(base + i, weights[i], gradients[i], tile.template load<0>(base + i),
                             tile.template load<1>(base + i));
    for (int i = 0; i < length; ++i) F::store(tile.weights, tile.offset(base + i), weights[i]);
  }
}

template <class Rule>
void masked_step(const Launch& launch, const MaskedStep<Rule>& op) {
  for (int64_t owner = 0; owner < launch.table.span_count; ++owner) op.begin(owner, op.gradients[owner]);
  for_each_tile(sized(launch, 1 << 13), [&](auto format, const Tile tile) {
    const Slot& slot = op.settings.slots[tile.owner];
    if (!slot.gradient) return;
    const MaskedTile<decltype(format), Rule> masked(op.rule, slot, tile);
    if (slot.offsets || slot.packed) step_scattered(masked, tile.count);
    else step_consecutive(masked, tile.count);
  });
}

}  // namespace

template <>
void run(const Launch& launch, const MaskedStep<Adam>& op) {
  masked_step(launch, op);
}

template <>
void run(const Launch& launch, const MaskedStep<Sgd<true>>& op) {
  masked_step(launch, op);
}

template <>
void run(const Launch& launch, const MaskedStep<Sgd<false>>& op) {
  masked_step(launch, op);
}

}  // namespace srdw::SRDW_BACKEND
