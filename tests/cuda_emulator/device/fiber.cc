#include "tests/cuda_emulator/device/fiber.h"

#include <sys/mman.h>

#include "tests/cuda_emulator/runtime/memory.h"

// A context is a stack pointer, with the registers that x86-64 System V preserves on top.
asm(R"(
  .pushsection .text
  .p2align 4
  .globl SwitchFiber
  .hidden SwitchFiber
  .type SwitchFiber, @function
SwitchFiber:
  pushq %rbp
  pushq %rbx
  pushq %r12
  pushq %r13
  pushq %r14
  pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15
  popq %r14
  popq %r13
  popq %r12
  popq %rbx
  popq %rbp
  ret
  .size SwitchFiber, . - SwitchFiber
  .popsection
)");

namespace fp8serve::emulator {

uintptr_t FiberStacks() {
  static const uintptr_t first = [] {
    constexpr size_t kGuardBytes = 16 << 10;
    const auto range = reinterpret_cast<uintptr_t>(ReserveZeroed(kAllStacksBytes + kStackBytes));
    const uintptr_t aligned = (range + kStackBytes - 1) / kStackBytes * kStackBytes;
    for (uintptr_t stack = aligned; stack < aligned + kAllStacksBytes; stack += kStackBytes) {
      mprotect(reinterpret_cast<void*>(stack), kGuardBytes, PROT_NONE);
    }
    return aligned;
  }();
  return first;
}

void* PrepareFiber(int index, void (*entry)()) {
  constexpr int kSavedRegisters = 6;
  // Staggered, or the tops of all stacks would compete for the same cache sets.
  const uintptr_t stagger = index % 64 * 192;
  auto* top = reinterpret_cast<void**>(FiberStacks() + (index + 1) * kStackBytes - stagger);
  top[-1] = nullptr;  // the return address of `entry`, at which backtraces end
  top[-2] = reinterpret_cast<void*>(entry);
  return top - 2 - kSavedRegisters;
}

}  // namespace fp8serve::emulator
