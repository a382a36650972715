// The emulated machine, for a test to set up and to inspect.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

// A device's primary context.
struct Context {
  int device;
  std::atomic<bool> created{false};
  cudaError_t loading = cudaSuccess;  // what loading a kernel there gives
};

namespace emulator {

constexpr int kDevices = 4;
inline Context contexts[kDevices] = {{0}, {1}, {2}, {3}};
inline int driver_version = CUDART_VERSION;  // 0 if there is no driver
inline thread_local Context* current = nullptr;

}  // namespace emulator
