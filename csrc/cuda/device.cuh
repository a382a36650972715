// Choosing the GPU that a call runs on.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace srdw::SRDW_BACKEND {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// Looked up at run time, so that the module also loads where there is no driver.
template <class Function>
Function* driver_function(const char* name) {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = driver ? dlsym(driver, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  return reinterpret_cast<Function*>(function);
}

// Makes a device current, and afterwards the caller's context, or none if it had none. Going back with cudaSetDevice
// would create a context, and a thread that has never chosen a device counts as being on GPU 0.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    int current;
    check(cudaGetDevice(&current));  // starts the driver, but creates no context
    static const auto get_context = driver_function<CUresult(CUcontext*)>("cuCtxGetCurrent");
    static const auto set_context = driver_function<CUresult(CUcontext)>("cuCtxSetCurrent");
    if (get_context(&previous_) != CUDA_SUCCESS) throw std::runtime_error("CUDA error: cuCtxGetCurrent failed");
    if (previous_ && current == device) return;
    check(cudaSetDevice(device));
    restore_ = set_context;
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    if (restore_) restore_(previous_);
  }

 private:
  CUcontext previous_;
  CUresult (*restore_)(CUcontext) = nullptr;
};

}  // namespace srdw::SRDW_BACKEND
