#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cpu/host_memory.h"
#include "kernels/cpu/instruction_sets.h"
#include "kernels/cpu/workers.h"

namespace fp8serve::cpu {

// A weight packed into panels, at its storage width.
class CpuWeight final : public Weight {
 public:
  static absl::StatusOr<std::unique_ptr<Weight>> Create(std::span<const HostMatrix> parts,
                                                        const InstructionSet& instruction_set,
                                                        HostAllocator& allocator, Workers& workers);

  const PackedWeight& packed() const { return packed_; }
  int64_t inputs() const { return inputs_; }
  // Null unless the integer kernels can use the weight.
  const IntegerProfile* profile() const { return profile_.parts > 0 ? &profile_ : nullptr; }

 private:
  HostMemory memory_;
  std::vector<float> column_factors_;
  std::vector<float> profile_values_;
  int64_t inputs_ = 0;
  PackedWeight packed_;
  IntegerProfile profile_;
};

}  // namespace fp8serve::cpu
