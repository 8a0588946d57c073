#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cpu/host_memory.h"
#include "kernels/cpu/instruction_sets.h"
#include "kernels/cpu/workers.h"

namespace fp8serve::cpu {

// A stream that does all work before the call that asks for it returns. Its results are always
// those that StreamOptions::deterministic asks for. The arguments must outlive it.
std::unique_ptr<Stream> CreateCpuStream(const InstructionSet& instruction_set,
                                        HostAllocator& allocator, Workers& workers);

}  // namespace fp8serve::cpu
