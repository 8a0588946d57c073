#pragma once

#include "absl/status/statusor.h"
#include "kernels/cuda_plugin.h"

namespace fp8serve {

// Opens the library that FP8SERVE_CUDA_LIBRARY names, or else libfp8serve_cuda.so from beside the
// executable or from its installation's lib/fp8serve.
absl::StatusOr<const CudaPlugin*> LoadCudaPlugin();

}  // namespace fp8serve
