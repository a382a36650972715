#include "core/survey.h"

#include <type_traits>

#include "cpu/traverse.h"
#include "cpu/vectors.h"

namespace srdw::SRDW_BACKEND {
namespace {

constexpr int kBatch = 128;  // vectors, whose exponents add up within 16 bits

// Tally::add on a batch, in lanes as narrow as the weights, once every start of a mantissa has been seen.
template <class F>
SRDW_INLINE void add_batch(Tally<F>& tally, const char* data) {
  using Bits = typename F::Bits;
  using Signed = std::make_signed_t<Bits>;
  typedef Bits Vector __attribute__((vector_size(sizeof(Words))));
  typedef Signed Signeds __attribute__((vector_size(sizeof(Words))));
  constexpr Bits kBinade = Tally<F>::kBinade, kExponent = F::kInfinity;
  Vector used = {}, outermost = {}, count = {}, negatives = {}, exponents = {};
  for (int v = 0; v < kBatch; ++v) {
    if (v * sizeof(Vector) % 64 == 0) fetch_ahead(data + v * sizeof(Vector), 64);
    const Vector weights = load<Vector>(data + v * sizeof(Vector));
    // Adding n to the exponent field takes the n greatest and the n least to below 2n.
    const Vector normal = Vector(Signeds((weights + kBinade) & kExponent) > Signed(kBinade)), kept = weights & normal;
    outermost |= normal & Vector(Signeds((weights + Bits(2 * kBinade)) & kExponent) < Signed(4 * kBinade));
    used |= kept, count -= normal, negatives += kept >> (8 * sizeof(Bits) - 1);
    exponents += (kept & kExponent) >> F::kMantissa;
  }
  for (size_t lane = 0; lane < sizeof(Vector) / sizeof(Bits); ++lane) {
    tally.bits_used |= (used[lane] & F::kMagnitude) | (outermost[lane] & F::kSign);
    tally.count += count[lane], tally.negatives += negatives[lane], tally.exponents += exponents[lane];
  }
}

}  // namespace

template <>
void run(const Launch& launch, const Survey& op) {
  for_each_tile(sized(launch), [&](auto format, const Tile tile) {
    using F = decltype(format);
    constexpr int64_t kSize = sizeof(typename F::Bits), kCount = kBatch * sizeof(Words) / kSize;
    Tally<F> tally;
    tally.mantissas = __atomic_load_n(&op.statistics[tile.owner].mantissas, __ATOMIC_RELAXED);
    for (int64_t begin = 0; begin < tile.count; begin += kCount) {
      const int64_t end = smaller(tile.count, begin + kCount);
      if (tally.mantissas == UINT32_MAX && end - begin == kCount) add_batch(tally, tile.data + begin * kSize);
      else
        for (int64_t i = begin; i < end; ++i) tally.add(F::load(tile.data, i));
    }
    tally.publish(op.statistics + tile.owner);
  });
}

}  // namespace srdw::SRDW_BACKEND
