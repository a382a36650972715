#include "cpu/shift.h"

#include "cpu/pattern.h"

namespace srdw::SRDW_BACKEND {
namespace {

// One pattern over one matrix.
struct Layer {
  uint64_t seed;
  int32_t weight;
  const int32_t* steps;
  int64_t columns, grid;
  bool undo;
};

typedef uint16_t Halves __attribute__((vector_size(4 * kWidth)));

template <int... i>
SRDW_INLINE Halves upper_halves(Words first, Words second, std::integer_sequence<int, i...>) {
  return SRDW_SHUFFLE(Halves, Halves(first), Halves(second), (2 * i + 1)...);
}

// What Mover does, on kLanes weights that lie on their format's own grid. Adding 1 to an exponent field takes
// the two that are not normal to 0 and 1.
template <class F>
SRDW_INLINE void shift_on_own_grid(const char* from, char* to, const Words (&amounts)[kVectors], uint32_t dither,
                                   bool undo) {
  constexpr uint32_t kLow = 1u << F::kMantissa;
  if constexpr (F::kType == kFloat32) {
    SRDW_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Words weights = load<Words>(from + v * sizeof(Words));
      const auto normal = Integers((weights + kLow) & F::kInfinity) > int32_t(kLow);
      store(to + v * sizeof(Words),
            undo ? weights - (amounts[v] & Words(normal)) : weights + (amounts[v] & Words(normal)));
    }
  } else {
    typedef int16_t Shorts __attribute__((vector_size(4 * kWidth)));
    constexpr int kDropped = 23 - F::kMantissa;
    const auto rounded = [&](int v) SRDW_LAMBDA {
      const Words dithers = dither + (lane_numbers() + v * kWidth) * kDitherStride;
      return (amounts[v] + (dithers >> (32 - kDropped))) << (16 - kDropped);
    };
    SRDW_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const Halves changes = upper_halves(rounded(v), rounded(v + 1), std::make_integer_sequence<int, 2 * kWidth>());
      const Halves weights = load<Halves>(from + v / 2 * sizeof(Halves));
      const auto normal = Shorts((weights + uint16_t(kLow)) & uint16_t(F::kInfinity)) > int16_t(kLow);
      store(to + v / 2 * sizeof(Halves),
            undo ? weights - (changes & Halves(normal)) : weights + (changes & Halves(normal)));
    }
  }
}

template <class F, bool kOwnGrid, bool kUndo = false>
void shift_rows(const Layer layer, const char* from, char* to, int64_t start, int64_t count) {
  constexpr int kSize = sizeof(typename F::Bits);
  const Mover<F> move(layer.grid, layer.undo);
  for (int64_t row = start / layer.columns, begin = start % layer.columns; count; ++row, begin = 0) {
    const int64_t end = smaller(layer.columns, begin + count);
    const RowPattern pattern(layer.seed, row);
    const auto shift_run = [&](const char* source, char* target, int64_t column, int bin,
                               const Words* signs) SRDW_LAMBDA {
      Words amounts[kVectors];
      SRDW_UNROLL
      for (int v = 0; v < kVectors; ++v)
        amounts[v] = with_signs(load<Words>(layer.steps + bin + v * kWidth) * uint32_t(layer.weight), signs[v]);
      if constexpr (kOwnGrid) {
        shift_on_own_grid<F>(source, target, amounts, pattern.dither(uint32_t(column)), kUndo);
      } else {
        int32_t own[kLanes];
        memcpy(own, amounts, sizeof own);
#pragma omp simd
        for (int lane = 0; lane < kLanes; ++lane)
          F::store(target, lane, move(F::load(source, lane), own[lane], pattern.dither(uint32_t(column + lane))));
      }
    };
    // A run that is cut short, at either end, goes through a copy.
    const auto shift_part = [&](int64_t first, int64_t stop) {
      char spare[kLanes * kSize] = {}, *part = spare + first % kLanes * kSize;
      memcpy(part, from + (first - begin) * kSize, (stop - first) * kSize);
      for_each_run(pattern, first - first % kLanes, stop, [&](int64_t column, int bin, const Words* signs) SRDW_LAMBDA {
        shift_run(spare, spare, column, bin, signs);
      });
      memcpy(to + (first - begin) * kSize, part, (stop - first) * kSize);
    };
    const int64_t head = smaller(end, (begin + kLanes - 1) / kLanes * kLanes), tail = larger(head, end - end % kLanes);
    if (begin < head) shift_part(begin, head);
    for_each_run(pattern, head, tail, [&](int64_t column, int bin, const Words* signs) SRDW_LAMBDA {
      const int64_t at = (column - begin) * kSize;
      fetch_ahead(to + at, kLanes * kSize);
      shift_run(from + at, to + at, column, bin, signs);
    });
    if (tail < end) shift_part(tail, end);
    from += (end - begin) * kSize, to += (end - begin) * kSize, count -= end - begin;
  }
}

// Moves `count` weights from index `start` of the matrix. `from` and `to` are where that weight lies, and may be equal.
void move_by(int64_t dtype, const Layer& layer, const char* from, char* to, int64_t start, int64_t count) {
  with_format(dtype, [&](auto format) {
    using F = decltype(format);
    if constexpr (F::kType != kFloat64)
      if (layer.grid == F::kType)
        return (layer.undo ? shift_rows<F, true, true> : shift_rows<F, true>)(layer, from, to, start, count);
    shift_rows<F, false>(layer, from, to, start, count);
  });
}

}  // namespace

void shift_into(const Shift& shift, const Origin& origin, const Span& span, const char* from, int64_t start,
                int64_t count, char* to) {
  for (int64_t number = 0; number < shift.layers; ++number) {
    const Origin::Slot slot = origin.slot(number);
    if (!slot.weight) continue;
    const Layer layer{slot.seed, int32_t(slot.weight), shift.steps + number * kSteps, origin.columns, span.grid, false};
    move_by(span.dtype, layer, from, to, start, count);
    from = to;
  }
  if (from != to) memcpy(to, from, count * item_bytes(span.dtype));
}

template <>
void run(const Launch& launch, const ShiftFingerprint& op) {
  int32_t steps[kSteps];
  for (int bin = 0; bin < kSteps; ++bin) steps[bin] = op.steps[bin % kBins];
  for_each_tile(sized(launch), [&](auto, const Tile tile) {
    const Span& span = *tile.span;
    const Layer layer{span.seed, int32_t(span.setting), steps, span.columns, span.grid, op.undo};
    move_by(span.dtype, layer, tile.data, tile.data, tile.start, tile.count);
  });
}

}  // namespace srdw::SRDW_BACKEND
