#include "cuda/hash_blocks.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

template <Input kInput>
__global__ void __launch_bounds__(kThreads) hash_blocks(Table table, HashBlocks op) {
  hash_tiles<kInput>(table, op, [&](int64_t index, const uint32_t (&digest)[8]) {
    SRDW_UNROLL
    for (int i = 0; i < 8; ++i) op.digests[8 * index + i] = digest[i];
  });
}

}  // namespace

template <>
void run(const Launch& launch, const HashBlocks& op) {
  const int slots = kThreads / threads_per_tile(op);
  start(op.cleared ? hash_blocks<Input::kCleared> : hash_blocks<Input::kAsItIs>, launch,
        (launch.table.tile_count + slots - 1) / slots, op);
}

}  // namespace srdw::SRDW_BACKEND
