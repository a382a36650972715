// Just enough of CUDA to run csrc/cuda on a machine without a GPU, so that its indexing and barriers are tested there.
//
// Blocks run side by side, on real threads. A block's threads are coroutines that take turns at each barrier, last
// thread first on every other turn, which exposes most missing barriers. It says nothing of speed or of the device's
// compiler.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#define CUDART_VERSION 12080
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static thread_local
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  constexpr dim3(unsigned x = 1) : x(x) {}
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
inline thread_local dim3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

enum cudaError_t {
  cudaSuccess,
  cudaErrorLaunchFailure,
  cudaErrorInsufficientDriver,
  cudaErrorInvalidDevice,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion,
};
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor };
struct cudaFuncAttributes {};
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };
using cudaStream_t = void*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace emulator {
// Returns false if threads were left waiting at a barrier that others never reached.
bool run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
// Waits for the whole warp or block, and returns the value that each of its threads offered.
const uint64_t* meet_warp(uint64_t value);
const uint64_t* meet_block(uint64_t value);
// Loads a kernel in the calling thread's context.
cudaError_t load_kernel();

// In a namespace, because the real runtime may be linked into the same module.
inline namespace runtime {
const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetLastError();
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
}  // namespace runtime
}  // namespace emulator
using namespace emulator::runtime;

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return emulator::load_kernel(); }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  return memcpy(to, from, bytes), cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  if (const cudaError_t status = emulator::load_kernel()) return status;
  const bool finished = emulator::run_grid(config->gridDim.x, config->blockDim.x, [&] { kernel(arguments...); });
  return finished ? cudaSuccess : cudaErrorLaunchFailure;
}

inline void __syncthreads() { emulator::meet_block(0); }
inline void __syncwarp() { emulator::meet_warp(0); }

inline int __syncthreads_or(int predicate) {
  const uint64_t* offered = emulator::meet_block(predicate != 0);
  for (unsigned thread = 0; thread < blockDim.x; ++thread)
    if (offered[thread]) return 1;
  return 0;
}

inline unsigned __ballot_sync(unsigned, int predicate) {
  const uint64_t* offered = emulator::meet_warp(predicate != 0);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; ++lane) mask |= unsigned(offered[lane]) << lane;
  return mask;
}

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, emulator::meet_warp(bits) + lane, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

template <class T>
T atomicAdd(T* at, T amount) {
  return __atomic_fetch_add(at, amount, __ATOMIC_RELAXED);
}

template <class T>
T __ldg(const T* at) {
  return *at;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, int by) {
  return uint32_t((uint64_t(high) << 32 | low) >> by % 32);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= uint32_t((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
