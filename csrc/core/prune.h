// Magnitude pruning: an exact selection in two passes over the weights, with little memory.
//
// Weights are ordered by rank (the magnitude) and then by index, so no two are equal. A search keeps a range of that
// order which holds the last weight to prune, and narrows it with histograms:
//   1. A sample brackets the last weight.
//   2. A pass counts the weights before the bracket, and bins those inside. It repeats while the chosen bin holds too
//      many, and starts from the whole order if the bracket missed.
//   3. A pass zeroes the weights before the range, and lists those inside as candidates.
//   4. The same search, over the candidates alone, settles them.
#pragma once

#include "core/table.h"

namespace srdw {

constexpr int kMostBinBits = 12;

SRDW_INLINE int bit_length(uint64_t value) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(value);
#else
  return value ? 64 - __builtin_clzll(value) : 0;
#endif
}

// Ranks are magnitudes as patterns of `type`, which holds every format in the selection. All NaNs share the last rank.
SRDW_INLINE uint64_t last_rank(int64_t type) {
  return (uint64_t(2 * exponent_bias(type) + 1) << mantissa_bits(type)) + 1;
}

template <class F>
SRDW_INLINE uint64_t rank_of(typename F::Word magnitude, int64_t type) {
  if (type == F::kType) return smaller<typename F::Word>(magnitude, F::kInfinity + 1);
  if (magnitude > F::kInfinity) return last_rank(type);
  const uint32_t single = reinterpret<uint32_t>(float(F::widen(magnitude)));
  if (type == kFloat32) return single;
  // Subnormals go by way of an integer, which flush-to-zero leaves alone.
  return reinterpret<uint64_t>(single >> 23 ? double(reinterpret<float>(single)) : double(single) * 0x1p-149);
}

// The least magnitude whose rank is at least `rank`, or kSign if there is none.
template <class F>
SRDW_INLINE typename F::Word least_magnitude(uint64_t rank, int64_t type) {
  using Word = typename F::Word;
  if (rank > last_rank(type)) return F::kSign;
  if (type == F::kType) return Word(rank);
  Word least = 0;
  for (Word step = F::kSign / 2; step; step /= 2) least += rank_of<F>(least + step - 1, type) < rank ? step : 0;
  return least;
}

// Indices follow logical order. A tensor such as a channels_last one lies in memory as a stack of transposed matrices:
// Span::setting is then their logical width, or else 0, and Span::seed their logical height.
struct Order {
  int64_t first, width, height;

  SRDW_INLINE explicit Order(const Span& span) : first(span.first), width(span.setting), height(int64_t(span.seed)) {}

  // From a place in the tensor's memory to an index among all the tensors, and back.
  SRDW_INLINE int64_t index(int64_t place) const { return first + (width ? turned(place, height, width) : place); }
  SRDW_INLINE int64_t place(int64_t index) const {
    return width ? turned(index - first, width, height) : index - first;
  }

  // The tile's indices are at least low(tile) and below end(tile).
  SRDW_INLINE int64_t low(const Tile& tile) const { return tile.first() - (width ? tile.start % (width * height) : 0); }
  SRDW_INLINE int64_t end(const Tile& tile) const { return tile.first() + tile.count + width * height; }

  static SRDW_INLINE int64_t turned(int64_t at, int64_t columns, int64_t rows) {
    const int64_t own = at % (columns * rows);
    return at - own + own % columns * rows + own / columns;
  }
};

// Both pairs are inclusive. The indices are narrowed only once low == high.
struct Range {
  uint64_t low, high;
  int64_t first, last;

  SRDW_INLINE bool follows(uint64_t rank, int64_t index) const { return rank < low || (rank == low && index < first); }
  SRDW_INLINE bool reaches(uint64_t rank, int64_t index) const {
    return rank < high || (rank == high && index <= last);
  }
};

// A range's ranks as magnitudes of F, from `low` to before `end`. Only the weights there need their rank worked out.
template <class F>
struct Band {
  typename F::Word low, end;

  SRDW_INLINE Band(const Range& range, int64_t type)
      : low(least_magnitude<F>(range.low, type)), end(least_magnitude<F>(range.high + 1, type)) {}
};

// Cuts a range into 2^bits bins: by rank, and with any bits left over by index.
struct Binning {
  Range range;
  int bits, rank_shift, index_bits, index_shift;

  SRDW_INLINE Binning(const Range& whole, int bin_bits) : range(whole), bits(bin_bits) {
    const int rank_bits = bit_length(range.high - range.low);
    rank_shift = larger(rank_bits - bits, 0), index_bits = larger(bits - rank_bits, 0);
    index_shift = larger(bit_length(range.last - range.first) - index_bits, 0);
  }
  SRDW_INLINE int size() const { return 1 << bits; }

  // Counts a weight in `before` if it precedes the range, or calls add(bin) if it lies inside.
  template <class Count, class Add>
  SRDW_INLINE void count(uint64_t rank, int64_t index, Count& before, Add add) const {
    if (range.follows(rank, index)) ++before;
    else if (range.reaches(rank, index)) add(bin(rank, index));
  }

  template <class Rank>
  SRDW_INLINE int bin(Rank rank, int64_t index) const {
    return int((rank - Rank(range.low)) >> rank_shift) << index_bits | int((index - range.first) >> index_shift);
  }

  // Whether each magnitude in the range's band is its own rank and lies inside, so that bin() can take it directly.
  template <class F>
  SRDW_INLINE bool is_direct(int64_t type) const {
    return type == F::kType && range.low < range.high && range.high <= F::kInfinity;
  }

  // The least range that covers bins `from` to `to`.
  SRDW_INLINE Range cover(int from, int to) const {
    Range piece = range;
    piece.low = smaller(range.high, range.low + (uint64_t(from >> index_bits) << rank_shift));
    piece.high = smaller(range.high, range.low + ((uint64_t((to >> index_bits) + 1) << rank_shift) - 1));
    if (from >> index_bits != to >> index_bits || !index_bits) return piece;
    const int64_t groups = (1 << index_bits) - 1;
    piece.first = smaller(range.last, range.first + ((from & groups) << index_shift));
    piece.last = smaller(range.last, range.first + (((to & groups) + 1) << index_shift) - 1);
    return piece;
  }
};

// Where an ordinal, counted from 1, falls in a histogram: in the first or last bin if it lies outside.
struct Place {
  int bin;
  int64_t before, count;
};

template <class Count>
SRDW_INLINE Place locate(const Count* bins, int size, int64_t ordinal) {
  int bin = 0;
  int64_t before = 0;
  while (bin + 1 < size && before + int64_t(bins[bin]) < ordinal) before += bins[bin++];
  return {bin, before, int64_t(bins[bin])};
}

// Looks for weight number `ordinal`. Its methods take locate(ordinal), which returns a Place in the range's histogram.
struct Search {
  Range range;
  int64_t ordinal;
  int64_t inside, wanted;  // how many weights the range holds, and how many of them are to be pruned

  SRDW_INLINE bool settled() const { return wanted == inside; }

  // Returns false, and changes nothing, if the weight is not in the range.
  template <class Locate>
  SRDW_INLINE bool narrow(const Binning& binning, int64_t before, Locate locate) {
    const Place place = locate(ordinal - before);
    const int64_t left = ordinal - before - place.before;
    if (left < 1 || left > place.count) return false;
    range = binning.cover(place.bin, place.bin), inside = place.count, wanted = left;
    return true;
  }
};

struct Candidate {
  uint64_t rank;
  int64_t index;
};

// The weights that compete with each other: all those of a launch, or one tensor's. srdw_fast/ops/pruning.py fills the
// first six fields.
struct Selection {
  int64_t first, count;
  int64_t rank_type;
  int64_t bin_bits, capacity;  // its share of the workspace holds 2^bin_bits counts, then `capacity` candidates
  int64_t workspace;           // where that share starts, in words

  Search search;
  int64_t before;  // weights that the current pass has counted before the range
  int64_t listed;  // candidates
  enum : int64_t { kSearching, kReady, kDone } stage;

  SRDW_INLINE Range whole() const { return {0, last_rank(rank_type), first, first + count - 1}; }

  // Ties in the rounding go to the even number, as in Python.
  SRDW_INLINE void begin(double amount) {
    const int64_t ordinal = int64_t(rint(amount * double(count)));
    search = ordinal ? Search{whole(), ordinal, count, ordinal} : Search{{0, 0, -1, -1}, 0, 0, 0};
    before = listed = 0;
    stage = search.settled() ? kReady : kSearching;
  }

  // The sample has one weight from each run of so many.
  SRDW_INLINE int64_t stride() const {
    return larger(smaller<int64_t>(count / 2048, 2048), larger<int64_t>(count >> 18, 8));
  }

  // A second sample round resolves the bracket more finely, which pays only at size.
  static SRDW_INLINE int sample_rounds(int64_t weights) { return weights >> 22 ? 2 : 1; }

  // Calls visit(index in the tile) on the tile's sampled weights: on piece `piece` of `pieces`.
  template <class Visit>
  SRDW_INLINE void for_each_sampled(const Tile& tile, int piece, int pieces, Visit visit) const {
    const int64_t step = stride(), from = tile.first() - first;
    for (int64_t run = from / step + piece; run * step < from + tile.count; run += pieces) {
      const int64_t at = run * step + int64_t((spread(0, run) >> 40) * step >> 24) - from;
      if (at >= 0 && at < tile.count) visit(at);
    }
  }

  // Takes the histogram of a sample, and keeps `margin` standard deviations on each side of the expected place.
  template <class Locate>
  SRDW_INLINE void bracket(const Binning& binning, double margin, Locate locate) {
    const double expected = double(search.ordinal) / double(stride());
    const double reach = margin * (sqrt(expected * (1 - double(search.ordinal) / double(count))) + 2);
    search.range =
        binning.cover(locate(int64_t(expected - reach) - before).bin, locate(int64_t(expected + reach) - before).bin);
    before = 0;
  }

  // Takes the histogram of all the weights.
  template <class Locate>
  SRDW_INLINE void choose(const Binning& binning, Locate locate) {
    if (!search.narrow(binning, before, locate)) search.range = whole();
    else if (search.settled() || search.inside <= capacity) stage = kReady;
    before = 0;
  }

  // The search that settles the candidates.
  SRDW_INLINE Search among_candidates() const { return {search.range, search.wanted, search.inside, search.wanted}; }
};

// Zeroes the round(amount x count) first weights of each selection.
struct Prune {
  double amount, margin;
  Selection* selections;
  int64_t selection_count;  // 1, or one for each span
  int64_t largest;          // weights in the largest selection
  bool turned;              // whether any span's Order is more than a shift
  int64_t* workspace;       // its first word counts the finished selections
  uint8_t* kept;            // may be null; kept[i] receives whether this launch's element i, in memory order, stays

  SRDW_INLINE Selection& selection_of(const Tile& tile) const {
    return selections[selection_count > 1 ? tile.owner : 0];
  }
  SRDW_INLINE int64_t* bins(const Selection& selection) const { return workspace + selection.workspace; }
  SRDW_INLINE Candidate* candidates(const Selection& selection) const {
    return reinterpret_cast<Candidate*>(bins(selection) + (1 << selection.bin_bits));
  }

  // Decides a weight of the band in the pass that writes. A candidate stays for now.
  static SRDW_INLINE bool stays(Selection& selection, Candidate* candidates, uint64_t rank, int64_t index) {
    const Search& search = selection.search;
    if (!search.range.reaches(rank, index)) return true;
    if (search.range.follows(rank, index) || search.settled()) return false;
    const int64_t at = atomic_add(&selection.listed, 1);
    if (at < selection.capacity) candidates[at] = {rank, index};
    return true;
  }

  SRDW_INLINE void zero(const Table& table, int64_t index) const {
    const Span& span = table.span_at(index);
    const int64_t place = Order(span).place(index);
    with_format(span.dtype, [&](auto format) { decltype(format)::store(span.data, place, 0); });
    if (kept) kept[span.first + place - table.spans[0].first] = 0;
  }
};

}  // namespace srdw
