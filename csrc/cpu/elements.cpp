#include "core/elements.h"

#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {

template <>
void run(const Launch& launch, const CopyElements& op) {
  constexpr int64_t kBatch = 4096;
  in_parallel(launch, (op.count + kBatch - 1) / kBatch, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * kBatch; i < smaller(op.count, end * kBatch); ++i) op.copy(launch.table, i);
  });
}

}  // namespace srdw::SRDW_BACKEND
