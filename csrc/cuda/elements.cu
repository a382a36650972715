#include "core/elements.h"

#include "cuda/traverse.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

__global__ void __launch_bounds__(kThreads) copy_elements(Table table, CopyElements op) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i < op.count) op.copy(table.span_at(op.positions[i]), i);
}

}  // namespace

template <>
void run(const Launch& launch, const CopyElements& op) {
  start(copy_elements, launch, (op.count + kThreads - 1) / kThreads, op);
}

}  // namespace srdw::SRDW_BACKEND
