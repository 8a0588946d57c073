#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/backend.h"
#include "tests/kernels/estimate.h"
#include "tests/kernels/op_references.h"
#include "tests/kernels/rig.h"

namespace fp8serve::kernel_test {

struct AttendCase {
  DType dtype = DType::kFp32;
  std::vector<int32_t> lengths = {5, 1, 19};
  bool holes = false;
  int32_t heads = 2;
  int32_t kv_heads = 2;
  int32_t head_size = 16;
  float sharpness = 1;  // score_scale * sqrt(head_size), the deviation of random scores
  float soft_cap = 0;
  bool causal = false;
  int32_t window = 0;
  int32_t bias_reach = -1;  // negative: no bias
  int64_t offset = 0;       // of the slices
  Values query;             // empty: random, like the next two
  Values key;
  Values value;
};

// One AttendOp with its operands and its reference.
class AttendRun {
 public:
  AttendRun(std::shared_ptr<Device> device, const AttendCase& test_case);

  Rig& rig() { return rig_; }
  const AttendOp& op() const { return op_; }
  const AttendInputs& inputs() const { return inputs_; }

  // Each runs the op.
  Values Output();
  testing::AssertionResult IsRight();

 private:
  AttendInputs inputs_;
  Rig rig_;
  AttendOp op_;
};

}  // namespace fp8serve::kernel_test
