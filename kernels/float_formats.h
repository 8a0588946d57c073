#pragma once

// The storage formats as C++ types, with conversions that round to nearest even. FP16 and BF16
// overflow to Inf. FP8 saturates, Inf included, and NaN becomes code 0x7F, as in CUDA.

#include <cstdint>

#include "kernels/dtype.h"
#include "kernels/host_device.h"
#include "kernels/scalar_math.h"

namespace fp8serve {

struct Fp16 {
  uint16_t bits;
};
struct Bf16 {
  uint16_t bits;
};
struct Fp8E4M3 {
  uint8_t bits;
};
struct Fp8E5M2 {
  uint8_t bits;
};

inline constexpr float kE4M3Max = 448.0F;
inline constexpr float kE5M2Max = 57344.0F;
// Magnitudes up to this round to 448; above it they count as clipped.
inline constexpr float kE4M3SaturationThreshold = 464.0F;

namespace float_formats_internal {

// Rounds the bits of a non-negative float to a narrower format with no limit on the exponent.
template <int kMantissaBits, int kBias>
FP8SERVE_HOST_DEVICE uint32_t NarrowMagnitude(uint32_t magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kLeastNormal = uint32_t{128 - kBias} << 23;
  // The last place of this float is the subnormal step, so adding it rounds to that step.
  constexpr uint32_t kAnchor = uint32_t{128 - kBias + kDropped} << 23;
  const uint32_t subnormal =
      BitCast<uint32_t>(BitCast<float>(magnitude) + BitCast<float>(kAnchor)) - kAnchor;
  const uint32_t rounded = magnitude + ((1U << (kDropped - 1)) - 1) + ((magnitude >> kDropped) & 1);
  const uint32_t normal = (rounded - (uint32_t{127 - kBias} << 23)) >> kDropped;
  return magnitude < kLeastNormal ? subnormal : normal;
}

// The inverse, for finite codes.
template <int kMantissaBits, int kBias>
FP8SERVE_HOST_DEVICE uint32_t WidenMagnitude(uint32_t code) {
  constexpr uint32_t kLeastNormal = uint32_t{128 - kBias} << 23;
  const uint32_t shifted = code << (23 - kMantissaBits);
  const uint32_t subnormal =
      BitCast<uint32_t>(BitCast<float>(shifted + kLeastNormal) - BitCast<float>(kLeastNormal));
  return code < (1U << kMantissaBits) ? subnormal : shifted + (uint32_t{127 - kBias} << 23);
}

template <int kMantissaBits, int kBias, uint32_t kLargestCode>
FP8SERVE_HOST_DEVICE uint8_t EncodeSaturating(float x) {
  const uint32_t magnitude = MagnitudeBits(x);
  const uint32_t sign = (BitCast<uint32_t>(x) >> 24) & 0x80U;
  const uint32_t code = Min(NarrowMagnitude<kMantissaBits, kBias>(magnitude), kLargestCode);
  return static_cast<uint8_t>(magnitude > kInfinityBits ? 0x7FU : sign | code);
}

}  // namespace float_formats_internal

FP8SERVE_HOST_DEVICE float ToFloat(float x) { return x; }

FP8SERVE_HOST_DEVICE float ToFloat(Bf16 x) { return BitCast<float>(uint32_t{x.bits} << 16); }

FP8SERVE_HOST_DEVICE float ToFloat(Fp16 x) {
  const uint32_t code = x.bits & 0x7FFFU;
  const uint32_t finite = float_formats_internal::WidenMagnitude<10, 15>(code);
  const uint32_t magnitude = code >= 0x7C00U ? kInfinityBits | (code << 13) : finite;
  return BitCast<float>(magnitude | ((x.bits & 0x8000U) << 16));
}

FP8SERVE_HOST_DEVICE float ToFloat(Fp8E4M3 x) {
  const uint32_t code = x.bits & 0x7FU;
  const uint32_t finite = float_formats_internal::WidenMagnitude<3, 7>(code);
  return BitCast<float>((code == 0x7FU ? 0x7FC00000U : finite) | ((x.bits & 0x80U) << 24));
}

FP8SERVE_HOST_DEVICE float ToFloat(Fp8E5M2 x) {
  return ToFloat(Fp16{static_cast<uint16_t>(x.bits << 8)});
}

template <class T>
FP8SERVE_HOST_DEVICE T FromFloat(float x);

template <>
FP8SERVE_HOST_DEVICE float FromFloat<float>(float x) {
  return x;
}

template <>
FP8SERVE_HOST_DEVICE Bf16 FromFloat<Bf16>(float x) {
  const auto bits = BitCast<uint32_t>(x);
  const uint32_t rounded = (bits + 0x7FFFU + ((bits >> 16) & 1)) >> 16;
  return {static_cast<uint16_t>(MagnitudeBits(x) > kInfinityBits ? 0x7FFFU : rounded)};
}

template <>
FP8SERVE_HOST_DEVICE Fp16 FromFloat<Fp16>(float x) {
  const uint32_t magnitude = MagnitudeBits(x);
  const uint32_t sign = (BitCast<uint32_t>(x) >> 16) & 0x8000U;
  const uint32_t code = Min(float_formats_internal::NarrowMagnitude<10, 15>(magnitude), 0x7C00U);
  return {static_cast<uint16_t>(magnitude > kInfinityBits ? 0x7FFFU : sign | code)};
}

template <>
FP8SERVE_HOST_DEVICE Fp8E4M3 FromFloat<Fp8E4M3>(float x) {
  return {float_formats_internal::EncodeSaturating<3, 7, 0x7EU>(x)};
}

template <>
FP8SERVE_HOST_DEVICE Fp8E5M2 FromFloat<Fp8E5M2>(float x) {
  return {float_formats_internal::EncodeSaturating<2, 15, 0x7BU>(x)};
}

// Calls `visitor(T{})` with the type of a compute dtype: FP32, FP16 or BF16.
template <class Visitor>
decltype(auto) VisitComputeType(DType dtype, Visitor&& visitor) {
  if (dtype == DType::kFp16) return visitor(Fp16{});
  if (dtype == DType::kBf16) return visitor(Bf16{});
  return visitor(float{});
}

// The same for all five storage dtypes.
template <class Visitor>
decltype(auto) VisitStorageType(DType dtype, Visitor&& visitor) {
  if (dtype == DType::kFp8E4M3) return visitor(Fp8E4M3{});
  if (dtype == DType::kFp8E5M2) return visitor(Fp8E5M2{});
  return VisitComputeType(dtype, visitor);
}

}  // namespace fp8serve
