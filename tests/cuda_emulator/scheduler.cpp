// Runs an emulated grid's blocks on real threads, and the threads of each block as coroutines.
#include <cuda_runtime.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "coroutine.h"

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;

// To ThreadSanitizer, a worker and all its coroutines are one thread. It sees races only between the blocks of
// different workers, so there each block of a small grid has its own.
#ifdef __SANITIZE_THREAD__
constexpr unsigned kWorkers = 64;
#else
constexpr unsigned kWorkers = 2;
#endif

struct Thread {
  Coroutine coroutine;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  bool finished;
  const unsigned* awaited;  // the thread sleeps while this still equals `since`
  unsigned since;
};

// The values alternate between two rows, so that an early thread does not overwrite what a late one has yet to read.
struct Barrier {
  unsigned arrived = 0, generation = 0;
  uint64_t values[2][1024];
};

// Runs blocks, one after another.
struct Worker {
  Coroutine scheduler;
  std::vector<Thread> threads;
  std::vector<Barrier> barriers;  // the block's, then each warp's
  bool finished;
};

std::mutex one_grid;
Worker workers[kWorkers];
thread_local Worker* worker;
const std::function<void()>* body;

const uint64_t* meet(Barrier& barrier, unsigned members, unsigned place, uint64_t value) {
  Thread& self = worker->threads[threadIdx.x];
  uint64_t* row = barrier.values[barrier.generation % 2];
  row[place] = value;
  self.awaited = &barrier.generation, self.since = barrier.generation;
  if (++barrier.arrived == members) barrier.arrived = 0, ++barrier.generation;
  self.coroutine.yield_to(worker->scheduler);
  return row;
}

void enter() {
  (*body)();
  Thread& self = worker->threads[threadIdx.x];
  self.finished = true;
  self.coroutine.yield_to(worker->scheduler);
}

bool run_block() {
  for (unsigned i = 0; i < blockDim.x; ++i) {
    Thread& thread = worker->threads[i];
    thread.finished = false, thread.awaited = nullptr;
    // Stacks that all ended at one place in a page would evict each other from the cache.
    thread.coroutine.prepare(thread.stack.get(), kStackBytes - i % 64 * 64, enter);
  }
  for (unsigned left = blockDim.x, turn = blockIdx.x; left; ++turn) {
    bool moved = false;
    for (unsigned i = 0; i < blockDim.x; ++i) {
      threadIdx.x = turn % 2 ? blockDim.x - 1 - i : i;
      Thread& thread = worker->threads[threadIdx.x];
      if (thread.finished || (thread.awaited && *thread.awaited == thread.since)) continue;
      worker->scheduler.yield_to(thread.coroutine);
      moved = true, left -= thread.finished;
    }
    if (!moved) return false;
  }
  return true;
}

void work(unsigned first) {
  worker = workers + first;
  if (worker->threads.size() < blockDim.x) worker->threads.resize(blockDim.x);
  worker->barriers.assign(1 + blockDim.x / 32, Barrier{});
  worker->finished = true;
  for (blockIdx.x = first; blockIdx.x < gridDim.x && worker->finished; blockIdx.x += kWorkers)
    worker->finished = run_block();
}

}  // namespace

const uint64_t* meet_block(uint64_t value) { return meet(worker->barriers[0], blockDim.x, threadIdx.x, value); }
const uint64_t* meet_warp(uint64_t value) {
  return meet(worker->barriers[1 + threadIdx.x / 32], 32, threadIdx.x % 32, value);
}

bool run_grid(unsigned blocks, unsigned thread_count, const std::function<void()>& kernel) {
  const std::lock_guard<std::mutex> lock(one_grid);
  gridDim = blocks, blockDim = thread_count, body = &kernel;
  const unsigned used = std::min(blocks, kWorkers);
  std::vector<std::thread> others;
  for (unsigned first = 1; first < used; ++first) others.emplace_back(work, first);
  work(0);
  for (std::thread& other : others) other.join();
  return std::all_of(workers, workers + used, [](const Worker& own) { return own.finished; });
}

}  // namespace emulator
