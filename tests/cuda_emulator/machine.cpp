// Probes and uses the emulated GPUs as its arguments say, and then prints their state. test_contexts.py runs it.
#include <devices.h>

#include <iostream>

#include "cuda/probe.cu"
#include "cuda/traverse.cuh"

using namespace srdw::cuda_emulator;

void tell_device(srdw::Table, int) {
  if (threadIdx.x == 0) std::cout << "ran on " << emulator::current->device << "\n";
}

int main(int count, char** words) {
  for (int at = 1; at + 1 < count; at += 2) {
    const std::string step = words[at];
    const int number = std::stoi(words[at + 1]);
    const srdw::Launch launch{{}, number, nullptr, 0};
    const int64_t word = 0;
    if (step == "driver") emulator::driver_version = number;
    if (step == "no-image") emulator::contexts[number].loading = cudaErrorNoKernelImageForDevice;
    if (step == "no-jit") emulator::contexts[number].loading = cudaErrorUnsupportedPtxVersion;
    if (step == "choose") cudaSetDevice(number);
    if (step == "probe") std::cout << problem(number).value_or("usable") << "\n";
    try {
      if (step == "launch") start(tell_device, launch, 1, 0), wait_for(launch, &word);
    } catch (const std::runtime_error& error) {
      std::cout << error.what() << "\n";
    }
  }
  std::cout << "contexts";
  for (const Context& context : emulator::contexts)
    if (context.created) std::cout << " " << context.device;
  std::cout << ", current " << (emulator::current ? std::to_string(emulator::current->device) : "none");
  std::cout << ", " << cudaGetErrorString(cudaGetLastError()) << "\n";
}
