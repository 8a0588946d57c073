#pragma once

// The entry point of libfp8serve_cuda.so. The library is opened with dlopen and never closed, so
// one binary runs with or without CUDA. C++ types cross this boundary: both sides must come from
// one build.

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace fp8serve {

// Raise it with any change to backend.h or the headers that it includes.
inline constexpr int kCudaPluginAbi = 1;

struct CudaPlugin {
  int abi;
  absl::StatusOr<int> (*device_count)();
  absl::StatusOr<std::unique_ptr<Device>> (*open_device)(int index);
};

// Names an `extern "C" const CudaPlugin*()`.
inline constexpr char kCudaPluginSymbol[] = "fp8serve_cuda_plugin";

}  // namespace fp8serve
