// Turns quantised weights into float32, for the CPU alone: files are examined where they are mapped.
#pragma once

#include "core/table.h"

namespace srdw {

// GGUF's blocks, each of which holds its own scales. The types have ggml's numbers.
struct DequantiseBlocks {
  int type;
  const uint8_t* blocks;
  int64_t count;  // of blocks
  float* weights;
};

// Codes that are packed into bytes, with their scales apart: weight = level x step + offset.
struct DequantiseGroups {
  const uint8_t* codes;  // [rows, columns / per_byte, rounded up]
  int64_t rows, columns;
  int per_byte;           // 1, 2 or 4
  const float* levels;    // [256, per_byte]: what each byte stands for
  int64_t groups, run;    // in a row, and the consecutive columns in each
  const int32_t* owners;  // [columns]: if not null, each column's group
  const float* steps;     // [rows, groups]
  const float* offsets;   // the same
  float* weights;
};

}  // namespace srdw
