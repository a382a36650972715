#include "core/prune.h"

#include "cpu/magnitudes.h"

namespace srdw::SRDW_BACKEND {
namespace {

constexpr int kMostBins = 1 << kMostBinBits;
constexpr int kOwnCandidates = 512;
constexpr int kShort = 8192;
constexpr int64_t kShared = 1 << 20;  // a tensor of so many weights is worth all the threads

// Runs one selection, over tiles [first_tile, first_tile + tile_count), on the launch's threads.
class Pruner {
 public:
  Pruner(const Launch& launch, const Prune& op, const Selection& selection, int64_t first_tile, int64_t tile_count)
      : launch_(launch), op_(op), selection_(selection), first_tile_(first_tile), tile_count_(tile_count) {
    // The stack has more room than a small selection's share of the workspace.
    candidates_ = selection.capacity > kOwnCandidates ? op.candidates(selection) : own_candidates_;
    selection_.capacity = larger<int64_t>(selection.capacity, kOwnCandidates);
  }

  void run() {
    selection_.begin(op_.amount);
    if (selection_.stage == Selection::kSearching && selection_.count <= selection_.capacity)
      selection_.stage = Selection::kReady;
    const int bits = bits_for(selection_.count);
    const auto place = [&](int64_t ordinal) { return locate(bins_, 1 << bits, ordinal); };
    const int rounds = selection_.count < 4 * kMostBins ? 0 : Selection::sample_rounds(selection_.count);
    for (int round = 0; selection_.stage == Selection::kSearching; ++round) {
      const Binning binning(selection_.search.range, bits);
      count(binning, round < rounds);
      if (round < rounds) selection_.bracket(binning, op_.margin, place);
      else selection_.choose(binning, place);
    }
    in_parallel(launch_, tile_count_, 32, [&](int64_t begin, int64_t end) {
      visit_tiles(launch_, first_tile_ + begin, first_tile_ + end,
                  [&](auto format, const Tile tile) { write<decltype(format)>(tile); });
    });
    settle();
  }

 private:
  static int bits_for(int64_t count) { return smaller(larger(bit_length(count) - 1, 4), kMostBinBits); }

  void count(const Binning& binning, bool sampled) {
    memset(bins_, 0, binning.size() * sizeof *bins_);
    // A range of tiles is short enough for 32-bit counts.
    in_parallel(launch_, tile_count_, 256, [&](int64_t begin, int64_t end) {
      uint32_t bins[kMostBins];
      int64_t before = 0;
      memset(bins, 0, binning.size() * sizeof *bins);
      visit_tiles(launch_, first_tile_ + begin, first_tile_ + end, [&](auto format, const Tile tile) {
        before += sampled ? count_sample<decltype(format)>(tile, binning, bins)
                          : count_all<decltype(format)>(tile, binning, bins);
      });
      const auto merge = [&] {
        for (int bin = 0, size = binning.size(); bin < size; ++bin) bins_[bin] += bins[bin];
        selection_.before += before;
      };
      if (launch_.threads == 1) return merge();
#pragma omp critical(srdw_prune_bins)
      merge();
    });
  }

  template <class F>
  int64_t count_sample(const Tile tile, const Binning binning, uint32_t* bins) const {
    int64_t before = 0;
    selection_.for_each_sampled(tile, 0, 1,
                                [&](int64_t i) { __builtin_prefetch(tile.data + i * sizeof(typename F::Bits)); });
    selection_.for_each_sampled(tile, 0, 1, [&](int64_t i) {
      const uint64_t rank = rank_of<F>(F::load(tile.data, i) & F::kMagnitude, selection_.rank_type);
      binning.count(rank, Order(*tile.span).index(tile.start + i), before, [&](int bin) { ++bins[bin]; });
    });
    return before;
  }

  template <class F>
  int64_t count_all(const Tile tile, const Binning binning, uint32_t* bins) const {
    const int64_t type = selection_.rank_type;
    const Order order(*tile.span);
    const Band<F> band = band_in<F>(tile, binning.range);
    if (binning.is_direct<F>(type)) {
      return for_each_within<F>(tile.data, tile.count, band.low, band.end, [=](int64_t i) SRDW_LAMBDA {
        ++bins[binning.bin(F::load(tile.data, i) & F::kMagnitude,
                           binning.index_bits ? order.index(tile.start + i) : order.first)];
      });
    }
    int64_t before = 0;
    const int64_t below = for_each_within<F>(tile.data, tile.count, band.low, band.end, [&](int64_t i) SRDW_LAMBDA {
      const uint64_t rank = rank_of<F>(F::load(tile.data, i) & F::kMagnitude, type);
      binning.count(rank, order.index(tile.start + i), before, [&](int bin) { ++bins[bin]; });
    });
    return below + before;
  }

  // Empty where the range's indices miss the tile, so that ties there take the quick path too.
  template <class F>
  Band<F> band_in(const Tile& tile, const Range& range) const {
    Band<F> band(range, selection_.rank_type);
    if (Order(*tile.span).end(tile) <= range.first) band.low = band.end;
    if (Order(*tile.span).low(tile) > range.last) band.end = band.low;
    return band;
  }

  template <class F>
  void write(const Tile tile) {
    using Bits = typename F::Bits;
    const Search& search = selection_.search;
    Band<F> band = band_in<F>(tile, search.range);
    if (search.settled() && search.range.last >= Order(*tile.span).end(tile)) band.low = band.end;
    const Bits low = Bits(band.low), width = Bits(band.end - band.low);
    uint8_t* kept = op_.kept ? op_.kept + (tile.first() - launch_.table.spans[0].first) : nullptr;
    const auto in_band = [=](const char* group, uint64_t) SRDW_LAMBDA { return within<F>(group, band.low, band.end); };
    for_each_piece<F>(tile, [=](int64_t begin, int64_t end) SRDW_LAMBDA {
      if (kept) {
#pragma omp simd
        for (int64_t i = begin; i < end; ++i) kept[i] = Bits(F::load(tile.data, i) & F::kMagnitude) >= low;
      }
      if (width) {
        for_each_hit<F>(tile.data + begin * sizeof(Bits), end - begin, in_band, [&](int64_t at) {
          const int64_t i = begin + at;
          const uint64_t rank = rank_of<F>(F::load(tile.data, i) & F::kMagnitude, selection_.rank_type);
          if (Prune::stays(selection_, candidates_, rank, Order(*tile.span).index(tile.start + i))) return;
          F::store(tile.data, i, 0);
          if (kept) kept[i] = 0;
        });
      }
#pragma omp simd
      for (int64_t i = begin; i < end; ++i) {
        const Bits weight = Bits(F::load(tile.data, i));
        F::store(tile.data, i, Bits(weight & F::kMagnitude) < low ? Bits(0) : weight);
      }
    });
  }

  void settle() {
    const int64_t listed = smaller(selection_.listed, selection_.capacity);
    Search search = selection_.among_candidates();
    while (!search.settled()) {
      const Binning binning(search.range, bits_for(listed));
      int64_t before = 0;
      memset(bins_, 0, binning.size() * sizeof *bins_);
      for (int64_t i = 0; i < listed; ++i)
        binning.count(candidates_[i].rank, candidates_[i].index, before, [&](int bin) { ++bins_[bin]; });
      if (!search.narrow(binning, before, [&](int64_t ordinal) { return locate(bins_, binning.size(), ordinal); }))
        break;
    }
    for (int64_t i = 0; i < listed; ++i)
      if (search.range.reaches(candidates_[i].rank, candidates_[i].index))
        op_.zero(launch_.table, candidates_[i].index);
  }

  const Launch& launch_;
  const Prune& op_;
  Selection selection_;
  const int64_t first_tile_, tile_count_;
  Candidate* candidates_;
  int64_t bins_[kMostBins];
  Candidate own_candidates_[kOwnCandidates];
};

// A tensor that stays in the first cache is settled without histograms: its threshold is found a bit at a time.
template <class F>
void prune_short(const Span& span, int64_t ordinal, uint8_t* kept) {
  using Rank = std::make_signed_t<typename F::Bits>;  // more instruction sets compare signed numbers
  constexpr int kStep = 64 / sizeof(Rank);
  const int count = int(span.count), padded = (count + kStep - 1) / kStep * kStep;
  char* const data = span.data;
  alignas(64) Rank ranks[kShort];
  for (int i = 0; i < kStep; ++i) ranks[padded - kStep + i] = Rank(F::kMagnitude);
#pragma omp simd
  for (int i = 0; i < count; ++i) ranks[i] = Rank(rank_of<F>(F::load(data, i) & F::kMagnitude, F::kType));
  Rank threshold = 0;
  int64_t below = 0;
  for (Rank bit = Rank(F::kSign / 2); bit && below < ordinal; bit /= 2) {
    const Rank trial = threshold | bit;
    Rank less = 0;
    for (int i = 0; i < padded / kStep * kStep; ++i) less += ranks[i] < trial;
    if (less <= ordinal) threshold = trial, below = less;
  }
  for (int i = 0; below < ordinal; ++i)
    if (ranks[i] == threshold) ranks[i] = -1, ++below;
#pragma omp simd
  for (int i = 0; i < count; ++i) F::store(data, i, ranks[i] < threshold ? 0 : F::load(data, i));
  if (kept)
    for (int i = 0; i < count; ++i) kept[i] = ranks[i] >= threshold;
}

}  // namespace

template <>
void run(const Launch& launch, const Prune& op) {
  const Table& table = launch.table;
  if (op.selection_count == 1) return Pruner(sized(launch), op, op.selections[0], 0, table.tile_count).run();
  const auto prune_tensor = [&](const Launch& on, int64_t owner) {
    const Span& span = table.spans[owner];
    if (span.count <= kShort && !Order(span).width) {
      Selection selection = op.selections[owner];
      selection.begin(op.amount);
      uint8_t* kept = op.kept ? op.kept + (span.first - table.spans[0].first) : nullptr;
      return with_format(span.dtype,
                         [&](auto format) { prune_short<decltype(format)>(span, selection.search.ordinal, kept); });
    }
    Pruner(on, op, op.selections[owner], span.first_tile, (span.count + span.tile_size - 1) / span.tile_size).run();
  };
  Launch alone = launch;
  alone.threads = 1;
  in_parallel(sized(launch, 1 << 17), table.span_count, 64, [&](int64_t begin, int64_t end) {
    for (int64_t owner = begin; owner < end; ++owner)
      if (table.spans[owner].count < kShared) prune_tensor(alone, owner);
  });
  for (int64_t owner = 0; owner < table.span_count; ++owner)
    if (table.spans[owner].count >= kShared) prune_tensor(launch, owner);
}

}  // namespace srdw::SRDW_BACKEND
