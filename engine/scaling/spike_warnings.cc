#include "engine/scaling/spike_warnings.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace fp8serve {

std::vector<std::string> SpikeWarnings(const ScalingState& state) {
  // Where the guard would step in.
  constexpr float kSpikeRatio = 64;
  std::vector<std::string> warnings;
  for (const DeviceScalingState& device : state.devices) {
    for (const SlotState& slot : device.slots) {
      if (slot.history.empty()) continue;
      std::vector<float> sorted = slot.history;
      std::sort(sorted.begin(), sorted.end());
      const float usual = sorted[(sorted.size() - 1) / 2];
      if (sorted.back() <= kSpikeRatio * usual) continue;
      warnings.push_back(absl::StrFormat(
          "%s on %s has an amax of %.3g among usual ones of %.3g, so its fixed scale is coarse "
          "for ordinary requests; if that was a stray request, reset and warm up again",
          slot.name, device.device, sorted.back(), usual));
    }
  }
  return warnings;
}

}  // namespace fp8serve
