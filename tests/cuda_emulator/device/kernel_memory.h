#pragma once

// Checks every access of a kernel to shared and global memory.

#include <cstddef>
#include <string>

#include "tests/cuda_emulator/device/grid.h"
#include "tests/cuda_emulator/runtime/race_detector.h"

namespace fp8serve::emulator {

void BeginKernelMemory(const KernelLaunch& launch, int device);
// For a new block.
void BeginSharedMemory();

// Fails the kernel unless the access is allowed. `code` is where it is made, or null.
void CheckKernelAccess(const void* pointer, size_t bytes, Access access, Actor actor,
                       const void* code);

// "file+0xoffset", for addr2line.
std::string CodePlace(const void* code);

}  // namespace fp8serve::emulator
