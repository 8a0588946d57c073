#pragma once

// Runs a kernel: one block at a time, and in it one thread at a time, each until it has to wait.
// Blocks, warps and lanes take their turns in an order drawn from the seed.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "tests/cuda_emulator/device/intrinsics.h"
#include "tests/cuda_emulator/runtime/machine.h"

namespace fp8serve::emulator {

struct KernelLaunch {
  const void* kernel;
  void (*invoke)(const void* kernel, const void* arguments);
  std::vector<std::byte> arguments;
  dim3 grid;
  dim3 block;
  size_t dynamic_shared_bytes;
  size_t most_shared_bytes;  // static and dynamic together
};

Outcome RunGrid(const KernelLaunch& launch, int device);

// The rest is for the running thread of a kernel.

// Its linear index in the block.
uint32_t RunningThread();

// Abandons the kernel.
[[noreturn]] void FailKernel(Outcome outcome);

// Runs once when all lanes have met, with what each brought: null for one that is not there.
using WarpAction = void (*)(std::span<void* const, kLanes> lanes);

// Waits until the lanes of `mask` that have not exited call this with the same mask and action.
void MeetWarp(uint32_t mask, WarpAction action, void* brought);

}  // namespace fp8serve::emulator
