// Reads a matrix's columns as float32 rows, for the CPU alone: files are examined where they are mapped.
#pragma once

#include "core/table.h"

namespace srdw {

struct Transpose {
  const char* data;  // the first column's first weight
  int64_t dtype;
  int64_t height, count;  // of the columns
  int64_t pitch;          // bytes from one of the matrix's rows to the next
  float* values;          // [count, height]
};

}  // namespace srdw
