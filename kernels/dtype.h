#pragma once

#include <cstdint>

#include "kernels/host_device.h"

namespace fp8serve {

// The numbers are those of fp8serve.proto.
enum class DType : int32_t { kFp32 = 1, kFp16 = 2, kBf16 = 3, kFp8E4M3 = 4, kFp8E5M2 = 5 };

FP8SERVE_HOST_DEVICE constexpr bool IsFp8(DType dtype) {
  return dtype == DType::kFp8E4M3 || dtype == DType::kFp8E5M2;
}

FP8SERVE_HOST_DEVICE constexpr int64_t ElementBytes(DType dtype) {
  return dtype == DType::kFp32 ? 4 : (IsFp8(dtype) ? 1 : 2);
}

// The spelling of options, messages and metric labels.
constexpr const char* DTypeName(DType dtype) {
  switch (dtype) {
    case DType::kFp32:
      return "fp32";
    case DType::kFp16:
      return "fp16";
    case DType::kBf16:
      return "bf16";
    case DType::kFp8E4M3:
      return "fp8_e4m3";
    case DType::kFp8E5M2:
      return "fp8_e5m2";
  }
  return "unknown";
}

}  // namespace fp8serve
