#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/gemm_tuner.h"
#include "kernels/cuda/gpu.h"

namespace fp8serve::cuda {

// Compiles each program to a CUDA graph. FAILED_PRECONDITION if this build has no code for the GPU.
absl::StatusOr<std::unique_ptr<Stream>> CreateGpuStream(Gpu& gpu, GemmTuner& tuner,
                                                        const StreamOptions& options);

// See CudaPlugin::time_on_device.
absl::StatusOr<double> TimeGpuStream(Stream& stream, absl::FunctionRef<absl::Status()> enqueue);

}  // namespace fp8serve::cuda
