#pragma once

#include <cstdint>
#include <string>

#include "engine/model_spec.h"

namespace fp8serve {

// ModelDescription::fingerprint, given DeviceStore::hash(). Stored scaling state is tied to it: a
// change to what goes into either, or to its order, orphans users' state files.
std::string ModelFingerprint(const ModelSpec& spec, uint64_t stored_values_hash);

}  // namespace fp8serve
