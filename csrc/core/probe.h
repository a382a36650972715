// Why the CUDA kernels cannot run on a GPU, if they cannot. Asking runs no kernel and touches no other GPU.
#pragma once

#include <optional>
#include <string>

namespace srdw {

namespace cuda {
std::optional<std::string> problem(int device);
}
namespace cuda_emulator {
std::optional<std::string> problem(int device);
}

}  // namespace srdw
