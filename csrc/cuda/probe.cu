#include "core/probe.h"

#include "cuda/device.cuh"

namespace srdw::SRDW_BACKEND {
namespace {

__global__ void nothing() {}

std::string version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// Every file is compiled for the same architectures, so if one kernel loads, all do.
void load_a_kernel(int device) {
  int driver = 0, count = 0, major = 0, minor = 0;
  check(cudaDriverGetVersion(&driver));
  if (!driver) throw std::runtime_error("no NVIDIA driver was found");
  const std::string versions = "the kernels were built with CUDA " + version_name(CUDART_VERSION) +
                               ", and the driver supports CUDA " + version_name(driver);
  const cudaError_t counted = cudaGetDeviceCount(&count);
  if (counted == cudaErrorInsufficientDriver) throw std::runtime_error("the driver is too old: " + versions);
  check(counted);
  if (device < 0 || device >= count) throw std::runtime_error("there is no GPU " + std::to_string(device));
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  const OnDevice guard(device);
  cudaFuncAttributes attributes;
  const cudaError_t loaded = cudaFuncGetAttributes(&attributes, nothing);
  if (loaded == cudaSuccess) return;
  throw std::runtime_error("the kernels do not load on this GPU, whose architecture is " +
                           std::to_string(10 * major + minor) + " (" + cudaGetErrorString(loaded) + "); " + versions);
}

}  // namespace

std::optional<std::string> problem(int device) {
  try {
    load_a_kernel(device);
    return std::nullopt;
  } catch (const std::runtime_error& error) {
    cudaGetLastError();  // clears it
    return error.what();
  }
}

}  // namespace srdw::SRDW_BACKEND
