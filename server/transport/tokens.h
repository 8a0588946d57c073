#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace fp8serve {

enum class Access { kOpen, kInference, kManagement };

// The lines of the file that are not blank: at least one. An empty path gives none.
absl::StatusOr<std::vector<std::string>> ReadTokenFile(const std::string& path);

// Bearer tokens. A management token also allows inference. Without inference tokens, inference is
// open; without management tokens, management needs what inference needs.
struct Tokens {
  std::vector<std::string> inference;
  std::vector<std::string> management;

  // `authorization` is the header's value. UNAUTHENTICATED or PERMISSION_DENIED on refusal.
  absl::Status Check(Access access, std::string_view authorization) const;
};

}  // namespace fp8serve
