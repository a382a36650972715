#include "core/survey.h"

#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {

template <>
void run(const Launch& launch, const Survey& op) {
  for_each_tile(sized(launch), [&](auto format, const Tile tile) {
    using F = decltype(format);
    Tally<F> tally;
    for (int64_t i = 0; i < tile.count; ++i) tally.add(F::load(tile.data, i));
    tally.publish(op.statistics + tile.owner);
  });
}

}  // namespace srdw::SRDW_BACKEND
