#include "tests/cuda_emulator/runtime/number_formats.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <cstring>

namespace fp8serve::emulator {
namespace {

template <class T, class Code>
void WidenByTable(const void* from, size_t count, float* to) {
  static const float* const values = [] {
    constexpr size_t kCodes = size_t{1} << 8 * sizeof(Code);
    auto* table = new float[kCodes];
    for (size_t i = 0; i < kCodes; ++i) {
      const Code code = i;
      T number;
      std::memcpy(static_cast<void*>(&number), &code, sizeof(code));
      table[i] = static_cast<float>(number);
    }
    return table;
  }();
  for (size_t i = 0; i < count; ++i) to[i] = values[static_cast<const Code*>(from)[i]];
}

template <class T>
void StoreAs(float value, void* to) {
  const T number(value);
  std::memcpy(to, &number, sizeof(number));
}

}  // namespace

size_t BytesOf(cudaDataType type) {
  if (type == CUDA_R_32F) return 4;
  if (type == CUDA_R_16F || type == CUDA_R_16BF) return 2;
  return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2 ? 1 : 0;
}

void Widen(cudaDataType type, const void* from, size_t count, float* to) {
  if (type == CUDA_R_16F) return WidenByTable<__half, uint16_t>(from, count, to);
  if (type == CUDA_R_16BF) return WidenByTable<__nv_bfloat16, uint16_t>(from, count, to);
  if (type == CUDA_R_8F_E4M3) return WidenByTable<__nv_fp8_e4m3, uint8_t>(from, count, to);
  if (type == CUDA_R_8F_E5M2) return WidenByTable<__nv_fp8_e5m2, uint8_t>(from, count, to);
  std::memcpy(to, from, count * sizeof(float));
}

void Narrow(cudaDataType type, float value, void* to) {
  if (type == CUDA_R_16F) return StoreAs<__half>(value, to);
  if (type == CUDA_R_16BF) return StoreAs<__nv_bfloat16>(value, to);
  if (type == CUDA_R_8F_E4M3) return StoreAs<__nv_fp8_e4m3>(value, to);
  if (type == CUDA_R_8F_E5M2) return StoreAs<__nv_fp8_e5m2>(value, to);
  StoreAs<float>(value, to);
}

}  // namespace fp8serve::emulator
