#pragma once

// Stacks for the threads of one block, and a switch between them that takes a dozen instructions.
// Signal masks and floating-point modes are not switched, and sanitizers are not told: all that
// runs on these stacks is compiled without them.

#include <cstddef>
#include <cstdint>

#include "tests/cuda_emulator/runtime/machine.h"

namespace fp8serve::emulator {

// Each stack is aligned to its size.
inline constexpr uintptr_t kStackBytes = 256 << 10;
inline constexpr uintptr_t kAllStacksBytes = kMostBlockThreads * kStackBytes;

// The address of the first stack. Reserves them at first use.
uintptr_t FiberStacks();

// A context that starts `entry`, which must not return, on the stack of thread `index`.
void* PrepareFiber(int index, void (*entry)());

// Saves the running context in `*from` and resumes `to`.
extern "C" void SwitchFiber(void** from, void* to);

}  // namespace fp8serve::emulator
