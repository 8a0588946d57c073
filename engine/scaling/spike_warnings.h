#pragma once

#include <string>
#include <vector>

#include "engine/scaling/scaling_control.h"

namespace fp8serve {

// One for each slot whose largest amax is so far above its usual one that a scale fixed from it
// would flush ordinary activations to zero.
std::vector<std::string> SpikeWarnings(const ScalingState& state);

}  // namespace fp8serve
