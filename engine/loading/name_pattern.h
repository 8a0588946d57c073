#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace re2 {
class RE2;
}  // namespace re2

namespace fp8serve {

// An RE2 pattern for whole tensor or module names, with a small memory budget.
class NamePattern {
 public:
  static absl::StatusOr<NamePattern> Compile(const std::string& pattern);

  bool Matches(const std::string& name) const;

 private:
  explicit NamePattern(std::shared_ptr<const re2::RE2> compiled) : compiled_(std::move(compiled)) {}

  std::shared_ptr<const re2::RE2> compiled_;
};

}  // namespace fp8serve
