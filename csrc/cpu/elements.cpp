#include "core/elements.h"

#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {

template <>
void run(const Launch& launch, const CopyElements& op) {
  constexpr int64_t kBatch = 4096, kAhead = 48;
  in_parallel(sized(launch, op.count, 1 << 15), (op.count + kBatch - 1) / kBatch, 1, [&](int64_t begin, int64_t end) {
    const CopyElements own = op;
    for (int64_t i = begin * kBatch, stop = smaller(op.count, end * kBatch); i < stop;) {
      const Span span = launch.table.span_at(own.positions[i]);
      const int size = item_bytes(span.dtype);
      do {
        const int64_t ahead = own.positions[smaller(i + kAhead, stop - 1)] - span.first;
        __builtin_prefetch(span.data + smaller(ahead, span.count) * size);
        own.copy(span, i);
      } while (++i < stop && own.positions[i] < span.first + span.count);
    }
  });
}

}  // namespace srdw::SRDW_BACKEND
