#pragma once

#include <cublasLt.h>

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/cuda/gemm.h"

namespace fp8serve::cuda {

// Chooses cuBLASLt's algorithms for one GPU by timing them, once for each kind of product. All of
// its streams therefore give the same bits. Thread-safe.
class GemmTuner {
 public:
  using Choice = std::optional<cublasLtMatmulAlgo_t>;  // empty: the library has none

  // Reads the product's operands, whatever they hold, and leaves its output alone. Waits for the
  // library's stream, which must not be capturing.
  absl::StatusOr<Choice> Choose(const Gemm& gemm, GemmLibrary& library);

 private:
  absl::Mutex mutex_;
  std::map<std::vector<int64_t>, Choice> choices_ ABSL_GUARDED_BY(mutex_);  // by GemmSignature
};

}  // namespace fp8serve::cuda
