// Conversions and scans of plain arrays.

#include "kernels/cpu/simd/kernels.h"

namespace fp8serve::cpu::FP8SERVE_SIMD {
namespace {

// Bits is an unsigned type as wide as the elements. Magnitudes order as their bits do.
template <class Bits>
int64_t FindMagnitudeAtLeast(const void* values, int64_t count, Bits limit) {
  const auto magnitude = [values](int64_t index) {
    Bits bits;
    std::memcpy(&bits, static_cast<const std::byte*>(values) + index * sizeof(Bits), sizeof(Bits));
    return static_cast<Bits>(bits & (static_cast<Bits>(~Bits{0}) >> 1));
  };
  constexpr int64_t kChunk = 4096;
  for (int64_t begin = 0; begin < count; begin += kChunk) {
    const int64_t end = Min(begin + kChunk, count);
    Bits largest = 0;
    for (int64_t i = begin; i < end; ++i) largest = Max(largest, magnitude(i));
    if (largest < limit) continue;
    for (int64_t i = begin; i < end; ++i) {
      if (magnitude(i) >= limit) return i;
    }
  }
  return -1;
}

}  // namespace

void Widen(DType dtype, const void* from, int64_t count, float multiplier, float* to) {
  VisitStorageType(dtype, [=]<class T>(T) {
    const T* typed = static_cast<const T*>(from);
    int64_t i = 0;
    for (; kLanes > 1 && i + kLanes <= count; i += kLanes) {
      StoreFloats(hn::Mul(LoadFloats(typed + i), Splat(multiplier)), to + i);
    }
    for (; i < count; ++i) to[i] = LoadOne(typed + i) * multiplier;
  });
}

void Narrow(const float* from, int64_t count, float multiplier, DType dtype, void* to) {
  VisitStorageType(dtype, [=]<class T>(T) {
    // Local copies, since a store of bytes could change anything that has an address.
    const float* source = from;
    T* typed = static_cast<T*>(to);
    const int64_t size = count;
    const float factor = multiplier;
    int64_t i = 0;
    if constexpr (!std::is_same_v<T, Fp8E5M2> && kLanes > 1) {
      for (; i + kLanes <= size; i += kLanes) {
        StoreFloats(hn::Mul(LoadFloats(source + i), Splat(factor)), typed + i);
      }
    }
    for (; i < size; ++i) StoreOne(source[i] * factor, typed + i);
  });
}

void RoundTo(DType dtype, float* values, int64_t count) {
  if (dtype == DType::kFp32) return;
  constexpr int64_t kChunk = 512;
  uint16_t narrowed[kChunk];
  for (int64_t i = 0; i < count; i += kChunk) {
    const int64_t size = Min(kChunk, count - i);
    Narrow(values + i, size, 1.0F, dtype, narrowed);
    Widen(dtype, narrowed, size, 1.0F, values + i);
  }
}

uint32_t LargestMagnitude(const float* values, int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = Max(largest, MagnitudeBits(values[i]));
  return largest;
}

int64_t FindNonFinite(DType dtype, const void* values, int64_t count) {
  switch (dtype) {
    case DType::kFp16:
      return FindMagnitudeAtLeast<uint16_t>(values, count, 0x7C00);
    case DType::kBf16:
      return FindMagnitudeAtLeast<uint16_t>(values, count, 0x7F80);
    case DType::kFp8E4M3:
      return FindMagnitudeAtLeast<uint8_t>(values, count, 0x7F);
    case DType::kFp8E5M2:
      return FindMagnitudeAtLeast<uint8_t>(values, count, 0x7C);
    case DType::kFp32:
      break;
  }
  return FindMagnitudeAtLeast<uint32_t>(values, count, kInfinityBits);
}

}  // namespace fp8serve::cpu::FP8SERVE_SIMD
