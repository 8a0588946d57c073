#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

namespace fp8serve {

// The model's error when the flagged matrices are kept in 16 bits.
using ErrorWithKept = std::function<absl::StatusOr<double>(const std::vector<bool>& kept)>;

// A small set to keep for which the error was measured to be at most `max_error`, given that the
// empty set is not one. `own_errors` has what each matrix causes alone. OUT_OF_RANGE if keeping all
// is not enough.
absl::StatusOr<std::vector<bool>> FindMatricesToKeep(std::span<const double> own_errors,
                                                     double max_error, const ErrorWithKept& error);

// About how many errors that takes.
int ExpectedSearchPasses(size_t matrices);

}  // namespace fp8serve
