#include "kernels/cpu/host_arrays.h"

#include "kernels/cpu/instruction_sets.h"

namespace fp8serve {
namespace {

const cpu::Kernels& BestKernels() { return *cpu::SupportedInstructionSets().front().kernels; }

}  // namespace

void WidenArray(DType dtype, const void* from, int64_t count, float multiplier, float* to) {
  BestKernels().widen(dtype, from, count, multiplier, to);
}

void NarrowArray(const float* from, int64_t count, float multiplier, DType dtype, void* to) {
  BestKernels().narrow(from, count, multiplier, dtype, to);
}

float ArrayAmax(const float* values, int64_t count) {
  return BitCast<float>(BestKernels().largest_magnitude(values, count));
}

int64_t FindNonFinite(DType dtype, const void* values, int64_t count) {
  return BestKernels().find_non_finite(dtype, values, count);
}

}  // namespace fp8serve
