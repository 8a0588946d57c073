#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <random>

#include "kernels/backend.h"
#include "tests/kernels/checked_sink.h"
#include "tests/kernels/rig.h"

namespace fp8serve::kernel_test {

// Picks among settings whose full product would be too many cases; the same in every run.
class Chooser {
 public:
  int64_t Below(int64_t count) { return static_cast<int64_t>(generator_() % count); }
  bool Flip() { return Below(2) == 1; }
  DType ComputeDType() { return kComputeDTypes[Below(3)]; }

 private:
  std::mt19937 generator_;
};

// What a test of an operation with a RowSink starts from.
struct RowCase {
  Rig& rig;
  const CheckedSink& out;
  DType dtype;
  int64_t columns;
  Chooser& choose;

  // The live rows of an input.
  Values RandomRows(uint64_t seed, double deviation = 1, double mean = 0) const {
    return RandomIn(dtype, rig.live_rows() * columns, seed, deviation, mean);
  }
};

// Calls `body` for each compute dtype, each of kRowShapes and each of AllSinks, up to a failure.
void ForEachRowCase(const std::shared_ptr<Device>& device,
                    const std::function<void(const RowCase&)>& body);

}  // namespace fp8serve::kernel_test
