// What csrc/cuda uses of CUDA's driver. Opening the driver's library leads to devices.cpp.
#pragma once

#include <dlfcn.h>

enum CUresult { CUDA_SUCCESS };
using CUcontext = struct Context*;

namespace emulator {
void* open_driver(const char* library, int flags);
void* driver_symbol(void* driver, const char* name);
}  // namespace emulator

#define dlopen emulator::open_driver
#define dlsym emulator::driver_symbol
