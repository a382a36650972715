// Runs the threads of an emulated block as coroutines.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <memory>
#include <mutex>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;

struct Thread {
  ucontext_t context;
  bool finished;
  const unsigned* awaited;  // the thread sleeps while this still equals `since`
  unsigned since;
};

// The values alternate between two rows, so that an early thread does not overwrite what a late one has yet to read.
struct Barrier {
  unsigned arrived = 0, generation = 0;
  uint64_t values[2][1024];
};

std::mutex one_grid;
ucontext_t scheduler;
std::vector<Thread> threads;
std::vector<Barrier> barriers;  // the block's, then each warp's
const std::function<void()>* body;

const uint64_t* meet(Barrier& barrier, unsigned members, unsigned place, uint64_t value) {
  Thread& self = threads[threadIdx.x];
  uint64_t* row = barrier.values[barrier.generation % 2];
  row[place] = value;
  self.awaited = &barrier.generation, self.since = barrier.generation;
  if (++barrier.arrived == members) barrier.arrived = 0, ++barrier.generation;
  swapcontext(&self.context, &scheduler);
  return row;
}

void enter() {
  (*body)();
  threads[threadIdx.x].finished = true;
}

bool run_block(char* stacks) {
  for (Thread& thread : threads) {
    thread.finished = false, thread.awaited = nullptr;
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = stacks + (&thread - threads.data()) * kStackBytes;
    thread.context.uc_stack.ss_size = kStackBytes, thread.context.uc_link = &scheduler;
    makecontext(&thread.context, enter, 0);
  }
  for (unsigned left = blockDim.x, turn = blockIdx.x; left; ++turn) {
    bool moved = false;
    for (unsigned i = 0; i < blockDim.x; ++i) {
      threadIdx.x = turn % 2 ? blockDim.x - 1 - i : i;
      Thread& thread = threads[threadIdx.x];
      if (thread.finished || (thread.awaited && *thread.awaited == thread.since)) continue;
      swapcontext(&scheduler, &thread.context);
      moved = true, left -= thread.finished;
    }
    if (!moved) return false;
  }
  return true;
}

}  // namespace

const uint64_t* meet_block(uint64_t value) { return meet(barriers[0], blockDim.x, threadIdx.x, value); }
const uint64_t* meet_warp(uint64_t value) { return meet(barriers[1 + threadIdx.x / 32], 32, threadIdx.x % 32, value); }

bool run_grid(unsigned blocks, unsigned thread_count, const std::function<void()>& kernel) {
  const std::lock_guard<std::mutex> lock(one_grid);
  static const std::unique_ptr<char[]> stacks(new char[1024 * kStackBytes]);
  gridDim = blocks, blockDim = thread_count, body = &kernel;
  threads.resize(thread_count);
  barriers.assign(1 + thread_count / 32, Barrier{});
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    if (!run_block(stacks.get())) return false;
  return true;
}

}  // namespace emulator
