// Chooses the code that runs an operation: CUDA, or the best instruction set that this CPU has.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "core/probe.h"
#include "core/table.h"

namespace srdw {

// The back ends for host memory that this build and this CPU can run. The first is the default.
inline std::vector<std::string> host_backends() {
  std::vector<std::string> names;
#ifdef SRDW_X86
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  if (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    names.push_back("avx512");
  if (avx2) names.push_back("avx2");
#endif
  names.push_back("baseline");
#ifdef SRDW_CUDA_EMULATOR
  names.push_back("cuda_emulator");
#endif
  return names;
}

inline std::optional<std::string> cuda_problem([[maybe_unused]] int device) {
#ifdef SRDW_CUDA
  return cuda::problem(device);
#else
  return "this build has no CUDA kernels";
#endif
}

template <class Op>
auto cpu_runner([[maybe_unused]] const std::string& host_backend) -> void (*)(const Launch&, const Op&) {
#ifdef SRDW_X86
  if (host_backend == "avx512") return avx512::run<Op>;
  if (host_backend == "avx2") return avx2::run<Op>;
#endif
  return baseline::run<Op>;
}

template <class Op>
auto runner(int device, const std::string& host_backend) -> void (*)(const Launch&, const Op&) {
  if (device >= 0) {
#ifdef SRDW_CUDA
    return cuda::run<Op>;
#else
    throw std::runtime_error(*cuda_problem(device));
#endif
  }
#ifdef SRDW_CUDA_EMULATOR
  if (host_backend == "cuda_emulator") return cuda_emulator::run<Op>;
#endif
  return cpu_runner<Op>(host_backend);
}

}  // namespace srdw
