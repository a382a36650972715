#include "core/masked_step.h"

#include "cuda/traverse.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

// Gradients move from step to step. Their addresses travel as kernel arguments, which a graph captures by value.
template <class Rule>
struct Gradients {
  MaskedStep<Rule> op;
  int64_t first;
  int64_t addresses[kThreads];
};

template <class Rule>
__global__ void __launch_bounds__(kThreads) begin_step(Table table, Gradients<Rule> batch) {
  const int64_t owner = batch.first + threadIdx.x;
  if (owner < table.span_count) batch.op.begin(owner, batch.addresses[threadIdx.x]);
}

template <class Rule>
__global__ void __launch_bounds__(kThreads, 3) step_weights(Table table, MaskedStep<Rule> op) {
  const Tile tile = table.tile(blockIdx.x);
  const Slot& slot = op.settings.slots[tile.owner];
  if (!slot.gradient) return;
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    constexpr int kInFlight = sizeof(typename F::Real) == 4 ? 4 : 2;
    const MaskedTile<F, Rule> masked(op.rule, slot, tile);
    const int count = int(tile.count);
    for (int base = threadIdx.x; base < count; base += kInFlight * kThreads) {
      int64_t at[kInFlight];
      typename F::Word weights[kInFlight];
      typename F::Real gradients[kInFlight], first[kInFlight], second[kInFlight];
      // Past the end, a thread reloads its own first weight: without branches, all the loads are in flight at once.
      SRDW_UNROLL
      for (int u = 0; u < kInFlight; ++u) {
        const int i = base + u * kThreads < count ? base + u * kThreads : base;
        at[u] = masked.offset(i);
        weights[u] = F::load(masked.weights, at[u]);
        gradients[u] = masked.packed ? masked.packed_gradient(i) : value_of<F>(F::load(masked.gradients, at[u]));
        first[u] = masked.template load<0>(i), second[u] = masked.template load<1>(i);
      }
      SRDW_UNROLL
      for (int u = 0; u < kInFlight; ++u) {
        const int i = base + u * kThreads;
        if (i < count) F::store(masked.weights, at[u], masked.step(i, weights[u], gradients[u], first[u], second[u]));
      }
    }
  });
}

template <class Rule>
void masked_step(const Launch& launch, const MaskedStep<Rule>& op) {
  for (int64_t first = 0; first < launch.table.span_count; first += kThreads) {
    Gradients<Rule> batch{op, first, {}};
    memcpy(batch.addresses, op.gradients + first, 8 * smaller<int64_t>(kThreads, launch.table.span_count - first));
    start(begin_step<Rule>, launch, 1, batch);
  }
  start(step_weights<Rule>, launch, launch.table.tile_count, op);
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
