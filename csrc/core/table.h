// The table through which one launch covers a whole model. srdw_fast/ops/tensors/table.py builds it.
#pragma once

#include "core/formats.h"

namespace srdw {

// One contiguous tensor. Counts are in elements, or in bytes where dtype is kBytes.
struct Span {
  char* data;
  int64_t count;
  int64_t dtype;
  int64_t first;       // index of its first element among all the tensors of the call
  int64_t first_tile;  // index of its first tile in this launch
  int64_t tile_size;
  // Only some operations read the rest.
  int64_t grid;     // the DType whose values it holds
  int64_t columns;  // of its matrix
  uint64_t seed;
  int64_t setting;
  int64_t offset;
};

// A piece of one tensor: the work of one CUDA block or one CPU task.
struct Tile {
  const Span* span;
  int64_t owner;  // index of the span
  char* data;
  int64_t start;  // index of its first element in the tensor
  int64_t count;

  SRDW_INLINE int64_t first() const { return span->first + start; }
};

struct Table {
  const Span* spans;
  const int32_t* owners;  // the span of each tile
  int64_t span_count;
  int64_t tile_count;

  SRDW_INLINE Tile tile(int64_t index) const {
    const Span* span = spans + owners[index];
    const int64_t start = (index - span->first_tile) * span->tile_size;
    return {span, owners[index], span->data + start * item_bytes(span->dtype), start,
            smaller(span->tile_size, span->count - start)};
  }

  // The span that holds an element.
  SRDW_INLINE const Span& span_at(int64_t index) const {
    const Span* span = spans;
    for (int64_t left = span_count; left > 1; left -= left / 2) span += span[left / 2].first <= index ? left / 2 : 0;
    return *span;
  }
};

// Where a call runs. Every address in the table and in the operation belongs to that device.
struct Launch {
  Table table;
  int device;  // a CUDA ordinal, or -1 for the CPU
  void* stream;
  int threads;
};

// An unordered list that threads append to. The count goes on past the capacity, so a caller can retry with room.
struct Found {
  int64_t* count;
  int64_t* items;
  int64_t capacity;

  SRDW_INLINE void append(const int64_t* more, int64_t length) const {
    const int64_t at = atomic_add(count, length);
    for (int64_t i = 0; i < length && at + i < capacity; ++i) items[at + i] = more[i];
  }
  SRDW_INLINE void append(int64_t item) const { append(&item, 1); }
};

// Each back end specialises run() for each operation, in the file named after that operation.
namespace baseline {
template <class Op>
void run(const Launch&, const Op&);
}
namespace avx2 {
template <class Op>
void run(const Launch&, const Op&);
}
namespace avx512 {
template <class Op>
void run(const Launch&, const Op&);
}
namespace cuda {
template <class Op>
void run(const Launch&, const Op&);
}
namespace cuda_emulator {
template <class Op>
void run(const Launch&, const Op&);
}

}  // namespace srdw
