// Reading and writing chosen elements of floating-point tensors.
#pragma once

#include "core/table.h"

namespace srdw {

// Copies between values[i] and the bit pattern of the element at positions[i], counted across the spans.
struct CopyElements {
  const int64_t* positions;
  uint64_t* values;
  int64_t count;
  bool write;

  SRDW_INLINE void copy(const Table& table, int64_t i) const {
    int64_t owner = 0;
    for (int64_t left = table.span_count; left > 1; left -= left / 2)
      owner += table.spans[owner + left / 2].first <= positions[i] ? left / 2 : 0;
    const Span& span = table.spans[owner];
    with_format(span.dtype, [&](auto format) {
      using F = decltype(format);
      if (write) F::store(span.data, positions[i] - span.first, typename F::Word(values[i]));
      else values[i] = F::load(span.data, positions[i] - span.first);
    });
  }
};

}  // namespace srdw
