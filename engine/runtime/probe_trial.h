#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "engine/layers/device_store.h"
#include "kernels/backend.h"

namespace fp8serve {

struct TrialResult {
  const char* name = "";
  double tolerance = 0;  // on the relative L2 difference between two sound devices
  std::vector<float> values;
};

// Runs an operation like `op`, whose weights are in `origin`, on pseudo-random data that is the
// same on every device. Nothing that `op` points to is touched. Large GEMMs are scaled down.
// `rows` is at least 16.
absl::StatusOr<std::vector<TrialResult>> RunProbeTrial(const Op& op, int32_t rows,
                                                       const DeviceStore& origin, Device& device,
                                                       Stream& stream);

}  // namespace fp8serve
