#pragma once

#include "absl/status/status.h"
#include "engine/layers/device_store.h"
#include "engine/runtime/lane.h"
#include "engine/runtime/model_traits.h"

namespace fp8serve {

// Runs each kind of operation that the model can use, in each dtype, on the source's device and on
// the CPU. FAILED_PRECONDITION if they disagree.
//
// Operations are compared one by one, on the same inputs: across a whole layer, FP8 roundings that
// fall the other way would differ by as much as a real fault.
absl::Status ProbeDevice(const StepSource& source, const DeviceStore& store,
                         const ModelTraits& traits, const StreamOptions& options,
                         int64_t step_tokens);

}  // namespace fp8serve
