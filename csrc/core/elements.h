// Reading and writing chosen elements of floating-point tensors.
#pragma once

#include "core/table.h"

namespace srdw {

// Copies between values[i] and the bit pattern of the element at positions[i], counted across the spans.
// The positions increase.
struct CopyElements {
  const int64_t* positions;
  uint64_t* values;
  int64_t count;
  bool write;

  SRDW_INLINE void copy(const Span& span, int64_t i) const {
    with_format(span.dtype, [&](auto format) {
      using F = decltype(format);
      if (write) F::store(span.data, positions[i] - span.first, typename F::Word(values[i]));
      else values[i] = F::load(span.data, positions[i] - span.first);
    });
  }
};

}  // namespace srdw
