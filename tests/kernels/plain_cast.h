#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <memory>

#include "kernels/backend.h"
#include "tests/kernels/checked_sink.h"
#include "tests/kernels/estimate.h"
#include "tests/kernels/rig.h"

namespace fp8serve::kernel_test {

// Runs `x`, rows of `columns` values rounded to `dtype`, unchanged into a sink.
class PlainCast {
 public:
  PlainCast(std::shared_ptr<Device> device, DType dtype, int64_t columns, const Values& x,
            const SinkSpec& spec);

  Rig& rig() { return rig_; }
  const CheckedSink& out() const { return out_; }
  testing::AssertionResult IsRight() const { return out_.Holds(Exactly(x_)); }

 private:
  Values x_;
  Rig rig_;
  CheckedSink out_;
};

}  // namespace fp8serve::kernel_test
