// All selections advance together. Kernels over tiles read and write weights; kernels over selections narrow ranges.
#include "core/prune.h"

#include "cuda/traverse.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

constexpr int kCandidateBinBits = 10;

// A histogram's sums by thread and by warp, through which one thread finds an ordinal in three short scans.
struct Sums {
  int64_t threads[kThreads], warps[kWarps];

  // Every thread must call it.
  template <class Count>
  __device__ __forceinline__ void take(const Count* bins, int size) {
    const int share = larger(size / kThreads, 1), from = threadIdx.x * share;
    int64_t sum = 0;
    for (int bin = from; bin < smaller(from + share, size); ++bin) sum += bins[bin];
    threads[threadIdx.x] = sum;
    sum = fold(sum, Sum{});
    if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = sum;
    __syncthreads();
  }

  template <class Count>
  SRDW_INLINE Place find(const Count* bins, int size, int64_t ordinal) const {
    const int share = larger(size / kThreads, 1), used = size / share;
    const Place warp = locate(warps, (used + kWarp - 1) / kWarp, ordinal);
    const Place thread = locate(threads + warp.bin * kWarp, smaller(used, int(kWarp)), ordinal - warp.before);
    const int from = (warp.bin * kWarp + thread.bin) * share;
    const Place bin = locate(bins + from, share, ordinal - warp.before - thread.before);
    return {from + bin.bin, warp.before + thread.before + bin.before, bin.count};
  }
};

__global__ void __launch_bounds__(kThreads) begin_selections(Table, Prune op) {
  Selection& selection = op.selections[blockIdx.x];
  for (int bin = threadIdx.x; bin < 1 << selection.bin_bits; bin += kThreads) op.bins(selection)[bin] = 0;
  if (threadIdx.x == 0) selection.begin(op.amount);
  if (threadIdx.x == 0 && blockIdx.x == 0) op.workspace[0] = 0;
}

// One warp to a tile.
__global__ void __launch_bounds__(kThreads) count_sample(Table table, Prune op) {
  const int64_t index = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarp;
  if (index >= table.tile_count) return;
  const Tile tile = table.tile(index);
  Selection& selection = op.selection_of(tile);
  if (selection.stage != Selection::kSearching) return;
  const Binning binning(selection.search.range, int(selection.bin_bits));
  int64_t* bins = op.bins(selection);
  int before = 0;
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    selection.for_each_sampled(tile, threadIdx.x % kWarp, kWarp, [&](int64_t i) {
      const uint64_t rank = rank_of<F>(F::load(tile.data, i) & F::kMagnitude, selection.rank_type);
      binning.count(rank, Order(*tile.span).index(tile.start + i), before, [&](int bin) { atomic_add(bins + bin, 1); });
    });
  });
  before = fold(before, Sum{});
  if (threadIdx.x % kWarp == 0 && before) atomic_add(&selection.before, before);
}

// Without kTurned, the divisions are compiled out of the passes over all weights.
template <bool kTurned>
__device__ __forceinline__ Order order_of(const Tile& tile) {
  Order order(*tile.span);
  if (!kTurned) order.width = 0;
  return order;
}

template <bool kTurned>
__global__ void __launch_bounds__(kThreads) count_all(Table table, Prune op) {
  __shared__ uint32_t bins[1 << kMostBinBits];
  __shared__ uint32_t total_before;
  const Tile tile = table.tile(blockIdx.x);
  Selection& selection = op.selection_of(tile);
  if (selection.stage != Selection::kSearching) return;
  const Binning binning(selection.search.range, int(selection.bin_bits));
  const int64_t type = selection.rank_type;
  const Order order = order_of<kTurned>(tile);
  for (int bin = threadIdx.x; bin < binning.size(); bin += kThreads) bins[bin] = 0;
  if (threadIdx.x == 0) total_before = 0;
  __syncthreads();
  uint32_t before = 0;
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    const Band<F> band(binning.range, type);
    const bool direct = binning.is_direct<F>(type);
    for_each_element<F, false>(tile, [&](auto& weight, int i) {
      const typename F::Word magnitude = weight & F::kMagnitude;
      before += magnitude < band.low;
      if (magnitude - band.low >= band.end - band.low) return;
      const int64_t index = order.index(tile.start + i);
      if (direct) atomicAdd(bins + binning.bin(magnitude, index), 1u);
      else binning.count(rank_of<F>(magnitude, type), index, before, [&](int bin) { atomicAdd(bins + bin, 1u); });
    });
  });
  before = fold(before, Sum{});
  if (threadIdx.x % kWarp == 0) atomicAdd(&total_before, before);
  __syncthreads();
  int64_t* totals = op.bins(selection);
  for (int bin = threadIdx.x; bin < binning.size(); bin += kThreads)
    if (bins[bin]) atomic_add(totals + bin, bins[bin]);
  if (threadIdx.x == 0) atomic_add(&selection.before, total_before);
}

template <bool kSampled>
__global__ void __launch_bounds__(kThreads) narrow_ranges(Table, Prune op) {
  __shared__ Sums sums;
  Selection& selection = op.selections[blockIdx.x];
  if (selection.stage != Selection::kSearching) return;
  const Binning binning(selection.search.range, int(selection.bin_bits));
  int64_t* bins = op.bins(selection);
  sums.take(bins, binning.size());
  if (threadIdx.x == 0) {
    const auto place = [&](int64_t ordinal) { return sums.find(bins, binning.size(), ordinal); };
    if (kSampled) selection.bracket(binning, op.margin, place);
    else selection.choose(binning, place);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < binning.size(); bin += kThreads) bins[bin] = 0;
}

template <bool kTurned>
__global__ void __launch_bounds__(kThreads) write_weights(Table table, Prune op) {
  // Last tile first: the count has just left the end of the model in the L2 cache.
  const Tile tile = table.tile(table.tile_count - 1 - blockIdx.x);
  Selection& selection = op.selection_of(tile);
  if (selection.stage != Selection::kReady) return;
  const int64_t type = selection.rank_type;
  const Order order = order_of<kTurned>(tile);
  uint8_t* kept = op.kept ? op.kept + (tile.first() - table.spans[0].first) : nullptr;
  with_format(tile.span->dtype, [&](auto format) {
    using F = decltype(format);
    const Band<F> band(selection.search.range, type);
    map_to_bytes<F, true>(tile, kept, [&](auto& weight, int i) {
      const typename F::Word magnitude = weight & F::kMagnitude;
      bool stays = magnitude >= band.low;
      if (magnitude - band.low < band.end - band.low)
        stays =
            Prune::stays(selection, op.candidates(selection), rank_of<F>(magnitude, type), order.index(tile.start + i));
      if (!stays) weight = 0;
      return stays;
    });
  });
}

__global__ void __launch_bounds__(kThreads) settle_candidates(Table table, Prune op) {
  __shared__ uint32_t bins[1 << kCandidateBinBits];
  __shared__ uint32_t total_before;
  __shared__ Sums sums;
  __shared__ Search search;
  Selection& selection = op.selections[blockIdx.x];
  if (selection.stage != Selection::kReady) return;
  const Candidate* candidates = op.candidates(selection);
  const int64_t listed = smaller(selection.listed, selection.capacity);
  if (threadIdx.x == 0) search = selection.among_candidates();
  __syncthreads();
  while (!search.settled()) {
    const Binning binning(search.range, kCandidateBinBits);
    for (int bin = threadIdx.x; bin < binning.size(); bin += kThreads) bins[bin] = 0;
    if (threadIdx.x == 0) total_before = 0;
    __syncthreads();
    uint32_t before = 0;
    for (int64_t i = threadIdx.x; i < listed; i += kThreads)
      binning.count(candidates[i].rank, candidates[i].index, before, [&](int bin) { atomicAdd(bins + bin, 1u); });
    if (before) atomicAdd(&total_before, before);
    __syncthreads();
    sums.take(bins, binning.size());
    const auto place = [&](int64_t ordinal) { return sums.find(bins, binning.size(), ordinal); };
    // Narrowing fails only if another stream changes the weights meanwhile. The loop must still end.
    if (threadIdx.x == 0 && !search.narrow(binning, total_before, place)) search.wanted = search.inside;
    __syncthreads();
  }
  for (int64_t i = threadIdx.x; i < listed; i += kThreads)
    if (search.range.reaches(candidates[i].rank, candidates[i].index)) op.zero(table, candidates[i].index);
  if (threadIdx.x == 0) selection.stage = Selection::kDone, atomic_add(op.workspace, 1);
}

}  // namespace

template <>
void run(const Launch& launch, const Prune& op) {
  const int64_t tiles = launch.table.tile_count;
  start(begin_selections, launch, op.selection_count, op);
  for (int round = 0; round < Selection::sample_rounds(op.largest); ++round) {
    start(count_sample, launch, (tiles + kWarps - 1) / kWarps, op);
    start(narrow_ranges<true>, launch, op.selection_count, op);
  }
  do {
    start(op.turned ? count_all<true> : count_all<false>, launch, tiles, op);
    start(narrow_ranges<false>, launch, op.selection_count, op);
    start(op.turned ? write_weights<true> : write_weights<false>, launch, tiles, op);
    start(settle_candidates, launch, op.selection_count, op);
  } while (wait_for(launch, op.workspace) < op.selection_count);
}

}  // namespace srdw::SRDW_BACKEND
