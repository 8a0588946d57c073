#pragma once

// A model's scaling state as text. docs/scaling.md describes the format.

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/scaling/scaling_control.h"

namespace fp8serve {

struct StoredScaling {
  std::string fingerprint;  // ModelDescription's
  std::string options;      // the scaling options, on one line
  ScalingState state;       // without counts
};

std::string EncodeStateFile(const StoredScaling& stored);

// DATA_LOSS if the text is damaged, or of a later format version.
absl::StatusOr<StoredScaling> DecodeStateFile(std::string_view text);

// Any other error means that the file could not be read, and says nothing of its contents.
absl::StatusOr<StoredScaling> ReadStateFile(const std::filesystem::path& path);

}  // namespace fp8serve
