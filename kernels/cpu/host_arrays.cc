#include "kernels/cpu/host_arrays.h"

#include <cstddef>
#include <cstring>

#include "kernels/float_formats.h"

namespace fp8serve {
namespace {

template <class T>
float LoadElement(const void* values, int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(values) + index * sizeof(T), sizeof(T));
  return ToFloat(value);
}

}  // namespace

void WidenArray(DType dtype, const void* from, int64_t count, float multiplier, float* to) {
  VisitStorageType(dtype, [&]<class T>(T) {
    for (int64_t i = 0; i < count; ++i) to[i] = LoadElement<T>(from, i) * multiplier;
  });
}

void NarrowArray(const float* from, int64_t count, float multiplier, DType dtype, void* to) {
  VisitStorageType(dtype, [&]<class T>(T) {
    for (int64_t i = 0; i < count; ++i) {
      const T value = FromFloat<T>(from[i] * multiplier);
      std::memcpy(static_cast<std::byte*>(to) + i * sizeof(T), &value, sizeof(T));
    }
  });
}

float ArrayAmax(const float* values, int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = Max(largest, MagnitudeBits(values[i]));
  return BitCast<float>(largest);
}

int64_t FindNonFinite(DType dtype, const void* values, int64_t count) {
  return VisitStorageType(dtype, [&]<class T>(T) -> int64_t {
    for (int64_t i = 0; i < count; ++i) {
      if (!IsFinite(LoadElement<T>(values, i))) return i;
    }
    return -1;
  });
}

}  // namespace fp8serve
