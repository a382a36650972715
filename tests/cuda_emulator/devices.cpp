// Devices, contexts and errors as CUDA 12 documents them: cudaSetDevice creates the device's context, and so does the
// first use of the device by a thread that has none.
#include <cuda.h>
#include <devices.h>

#include <string_view>

namespace emulator {
namespace {

Context host{-1};  // serves the launches that srdw_fast._native makes on host tensors
thread_local int chosen = 0;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t recorded(cudaError_t status) { return status == cudaSuccess ? status : last_error = status; }
cudaError_t started() {
  return recorded(driver_version / 1000 < CUDART_VERSION / 1000 ? cudaErrorInsufficientDriver : cudaSuccess);
}
CUresult get_context(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult set_context(CUcontext context) { return current = context, CUDA_SUCCESS; }

}  // namespace

void* open_driver(const char* library, int) {
  return driver_version && std::string_view(library) == "libcuda.so.1" ? &driver_version : nullptr;
}

void* driver_symbol(void*, const char* name) {
  if (std::string_view(name) == "cuCtxGetCurrent") return reinterpret_cast<void*>(get_context);
  return std::string_view(name) == "cuCtxSetCurrent" ? reinterpret_cast<void*>(set_context) : nullptr;
}

cudaError_t load_kernel() {
  const cudaError_t status = current ? cudaSuccess : cudaSetDevice(chosen);
  return status == cudaSuccess ? recorded(current->loading) : status;
}

inline namespace runtime {

const char* cudaGetErrorString(cudaError_t status) {
  switch (status) {
    case cudaSuccess: return "no error";
    case cudaErrorLaunchFailure: return "threads did not all reach a barrier";
    case cudaErrorInsufficientDriver: return "insufficient driver";
    case cudaErrorInvalidDevice: return "invalid device";
    case cudaErrorNoKernelImageForDevice: return "no kernel image";
    default: return "unsupported PTX";
  }
}

cudaError_t cudaGetLastError() {
  const cudaError_t status = last_error;
  return last_error = cudaSuccess, status;
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = driver_version, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = kDevices, started(); }
cudaError_t cudaGetDevice(int* device) { return *device = current ? current->device : chosen, started(); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = attribute == cudaDevAttrComputeCapabilityMajor ? 7 : 5, started();
}

cudaError_t cudaSetDevice(int device) {
  if (started() != cudaSuccess) return last_error;
  if (device < host.device || device >= kDevices) return recorded(cudaErrorInvalidDevice);
  current = device == host.device ? &host : contexts + device;
  return chosen = device, current->created = true, cudaSuccess;
}

}  // namespace runtime
}  // namespace emulator
