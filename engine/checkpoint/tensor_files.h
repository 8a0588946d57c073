#pragma once

// Whole safetensors files, for requests, results and generated models.

#include <filesystem>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/host_tensor.h"

namespace fp8serve {

absl::StatusOr<std::vector<HostTensor>> ReadTensorFile(const std::filesystem::path& path);

// Replaces `path` only once the new file is complete.
absl::Status WriteTensorFile(const std::filesystem::path& path,
                             std::span<const HostTensor> tensors);

}  // namespace fp8serve
