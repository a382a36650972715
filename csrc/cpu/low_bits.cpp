#include "core/low_bits.h"

#include "cpu/shift.h"

namespace srdw::SRDW_BACKEND {
namespace {

// Gives a tile's weights, in increasing order, as a shift leaves them. Vectors make a few at a time.
template <class F>
class Reader {
 public:
  Reader(const Shift& shift, const Tile& tile) : shift_(shift), tile_(tile) {}

  // `likely` says how many elements from this one on are likely to be asked for.
  SRDW_INLINE typename F::Word operator()(int64_t element, int64_t likely) {
    if (!shift_.origins) return F::load(tile_.data, element);
    if (element >= stop_) make(element, likely);
    return F::load(made_, element - start_);
  }

 private:
  static constexpr int64_t kMost = 1024;

  void make(int64_t element, int64_t likely) {
    const Origin& origin = shift_.origin(tile_.owner);
    start_ = element - element % kLanes;
    stop_ = smaller(tile_.count, smaller(start_ + kMost, (element + likely + kLanes) / kLanes * kLanes));
    shift_into(shift_, origin, *tile_.span, tile_.data + start_ * sizeof(typename F::Bits), tile_.start + start_,
               stop_ - start_, made_);
    const int64_t first = origin.position + tile_.start + start_;
    const Patches<uint64_t>& kept = shift_.kept;
    for (int64_t at = kept.from(first); at < kept.count && kept.positions[at] < first + stop_ - start_; ++at)
      F::store(made_, kept.positions[at] - first, typename F::Word(kept.values[at]));
  }

  const Shift& shift_;
  const Tile& tile_;
  int64_t start_ = 0, stop_ = 0;
  alignas(64) char made_[kMost * sizeof(typename F::Bits)];
};

}  // namespace

template <>
void run(const Launch& launch, const ExchangeLowBits& op) {
  constexpr int64_t kAhead = 2;
  const Table& table = launch.table;
  for_each_tile(sized(launch, table.tile_count * (64 + table.spans[0].setting), 1 << 18), [&](auto format, Tile tile) {
    using F = decltype(format);
    constexpr int kSize = sizeof(typename F::Bits);
    // Copies, which no store to the weights can be taken to change.
    const ExchangeLowBits own = op;
    const Span span = *tile.span;
    tile.span = &span;
    const Grid<F> grid(span.grid);
    const int64_t start = own.start(tile), index = span.first_tile + tile.start / span.tile_size;
    if (index + kAhead < table.tile_count) {
      const Tile later = table.tile(index + kAhead);
      const uintptr_t carriers = uintptr_t(later.data) + own.start(later) * item_bytes(later.span->dtype);
      for (int at = 0; at <= 128 * kSize; at += 64) __builtin_prefetch(reinterpret_cast<const char*>(carriers + at));
    }
    Run run{start, start, 0};
    Reader<F> read(own.shift, tile);
    const int64_t offset = own.offset(tile);
    for (int64_t i = start; i < tile.count && run.count < span.setting; i += 2) {
      const auto weight = read(i, 2 * (span.setting - run.count));
      if (!grid.carries(weight)) continue;
      own.exchange<F>(tile, weight, grid.shift, i, offset + run.count++);
      run.stop = i + 1;
    }
    own.runs[index] = run;
  });
}

}  // namespace srdw::SRDW_BACKEND
