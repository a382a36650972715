#include "core/cells.h"

#include "cpu/traverse.h"
#include "cpu/vectors.h"

namespace srdw::SRDW_BACKEND {
namespace {

constexpr int32_t kLoudest = 1024, kDead = INT32_MIN;

// The sums of neighbouring lanes: those of `a`, and then those of `b`.
template <int... i>
SRDW_INLINE Floats pairs(Floats a, Floats b, std::integer_sequence<int, i...>) {
  return Floats(SRDW_SHUFFLE(Words, Words(a), Words(b), (2 * i)...)) +
         Floats(SRDW_SHUFFLE(Words, Words(a), Words(b), (2 * i + 1)...));
}

// The energies of kWidth consecutive runs.
template <class F, int kRun>
SRDW_INLINE Floats energies_at(const char* data) {
  if constexpr (kRun == 1) {
    const Floats values = load_floats<F>(data);
    return values * values;
  } else {
    const char* rest = data + kRun / 2 * kWidth * sizeof(typename F::Bits);
    return pairs(energies_at<F, kRun / 2>(data), energies_at<F, kRun / 2>(rest),
                 std::make_integer_sequence<int, kWidth>());
  }
}

template <class F, int kRun = kLongestRun>
void tile_energies(const Tile& tile, int64_t run, float* energies) {
  if constexpr (kRun > 1)
    if (run < kRun) return tile_energies<F, kRun / 2>(tile, run, energies);
  constexpr int kSize = sizeof(typename F::Bits), kStep = kRun * kWidth;
  for (int64_t at = 0; at < tile.count; at += kStep) {
    const int64_t count = smaller<int64_t>(kStep, tile.count - at);
    const char* data = tile.data + at * kSize;
    char padded[kStep * kSize];
    fetch_ahead(data, kStep * kSize);
    if (count < kStep) memset(padded, 0, sizeof padded), memcpy(padded, data, count * kSize), data = padded;
    const Floats found = energies_at<F, kRun>(data);
    if (count == kStep) store(energies + at / kRun, found);
    else memcpy(energies + at / kRun, &found, count / kRun * sizeof(float));
  }
}

// 1,024 times the binary logarithm, plus a constant. A parabola bends the mantissa into it.
SRDW_INLINE int32_t level_of(float energy) {
  const uint32_t pattern = reinterpret<uint32_t>(energy);
  const int32_t bits = pattern >> 13, fraction = bits & 1023;
  return pattern - 1 < Float32::kInfinity - 1 ? bits + (fraction * (1024 - fraction) * 355 >> 20) : kDead;
}

// Rounded down, and 0 for none.
SRDW_INLINE int32_t mean(int64_t sum, int64_t count) { return count ? int32_t(sum / count - (sum % count < 0)) : 0; }

}  // namespace

template <>
void run(const Launch& launch, const RunEnergies& op) {
  for_each_tile(sized(launch), [&](auto format, const Tile tile) {
    tile_energies<decltype(format)>(tile, op.run, op.of(launch.table, tile));
  });
}

// A level is taken less its row's mean and its column's, so that rescaled rows and loud columns do not count.
template <>
void run(const Launch&, const BinLevels& op) {
  const int64_t across = op.across, count = op.rows * across, rounds = (count + kBins - 1) / kBins;
  int32_t* __restrict const levels = op.levels;
  int64_t* __restrict const totals = op.columns;
  int64_t* __restrict const living = op.columns + across;
  for (int64_t i = 0; i < count; ++i) levels[i] = level_of(op.energies[i]);
  for (int32_t* row = levels; row < levels + count; row += across) {
    int64_t sum = 0, live = 0;
    for (int64_t i = 0; i < across; ++i) sum += row[i] == kDead ? 0 : row[i], live += row[i] != kDead;
    const int32_t centre = across > 1 ? mean(sum, live) : 0;
    for (int64_t i = 0; i < across; ++i) {
      const bool lives = row[i] != kDead;
      row[i] -= lives ? centre : 0, totals[i] += lives ? row[i] : 0, living[i] += lives;
    }
  }
  for (int64_t i = 0; i < across; ++i) totals[i] = mean(totals[i], living[i]);
  for (int32_t* row = levels; row < levels + count; row += across)
    for (int64_t i = 0; i < across; ++i) row[i] = row[i] == kDead ? 0 : row[i] - int32_t(totals[i]);

  const int32_t loudest = across > 1 ? kLoudest : 4 * kLoudest;
  int64_t sums[2 * kBins] = {};
  for (int64_t round = 0; round < rounds; ++round) {
    const int64_t first = round * kBins, length = smaller<int64_t>(kBins, count - first);
    const uint8_t* draws = op.draws + 4 * rounds + first;
    int64_t* own = sums + load<uint32_t>(op.draws + 4 * round) % kBins;
    for (int64_t i = 0; i < length; ++i)
      own[i] += with_sign(larger(-loudest, smaller(loudest, levels[first + i])), uint32_t(draws[i]) << 24);
  }
  for (int bin = 0; bin < kBins; ++bin) op.sums[bin] += (sums[bin] + sums[kBins + bin]) * op.say;
}

}  // namespace srdw::SRDW_BACKEND
