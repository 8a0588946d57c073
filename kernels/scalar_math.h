#pragma once

// Scalar functions for host and device. They have no branches and, on the host, call no library,
// so that loops over them vectorise.

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/host_device.h"

namespace fp8serve {

inline constexpr float kFloatMax = 3.402823466e+38F;

template <class To, class From>
FP8SERVE_HOST_DEVICE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
#ifdef __CUDA_ARCH__
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

template <class T>
FP8SERVE_HOST_DEVICE T Min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FP8SERVE_HOST_DEVICE T Max(T a, T b) {
  return a < b ? b : a;
}

FP8SERVE_HOST_DEVICE constexpr int64_t CeilDiv(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

FP8SERVE_HOST_DEVICE constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// The bits of |x|. They order as the magnitudes do, with Inf and then NaN above all finite ones.
FP8SERVE_HOST_DEVICE uint32_t MagnitudeBits(float x) { return BitCast<uint32_t>(x) & 0x7FFFFFFFU; }

inline constexpr uint32_t kInfinityBits = 0x7F800000U;

FP8SERVE_HOST_DEVICE bool IsFinite(float x) { return MagnitudeBits(x) < kInfinityBits; }

// e^x to a few units in the last place; 0 below -87 and Inf above 88.
FP8SERVE_HOST_DEVICE float Exp(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  constexpr float kRounder =
      12582912.0F;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  const float shifted = x * 1.44269504F + kRounder;
  const float exponent = shifted - kRounder;
  const float r = (x - exponent * 0.693359375F) + exponent * 2.12194440e-4F;  // x - exponent * ln 2
  float series = 1.0F / 720.0F;
  series = series * r + 1.0F / 120.0F;
  series = series * r + 1.0F / 24.0F;
  series = series * r + 1.0F / 6.0F;
  series = series * r + 0.5F;
  series = series * r + 1.0F;
  series = series * r + 1.0F;
  const float result = series * BitCast<float>((BitCast<uint32_t>(shifted) + 127U) << 23);
  return x < -87.0F ? 0.0F : (x > 88.0F ? BitCast<float>(kInfinityBits) : result);
#endif
}

// For x >= 1, to two units in the last place. On a GPU the exact quotient costs a branch and twice
// the instructions, which would keep an activation from running at the speed of memory.
FP8SERVE_HOST_DEVICE float Reciprocal(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0F, x);
#else
  return 1.0F / x;
#endif
}

FP8SERVE_HOST_DEVICE float Sigmoid(float x) { return Reciprocal(1.0F + Exp(-x)); }

FP8SERVE_HOST_DEVICE float Tanh(float x) {
  // Near zero the exponential form cancels, so the series takes over.
  const float x2 = x * x;
  const float series =
      x + x * x2 * (-1.0F / 3 + x2 * (2.0F / 15 + x2 * (-17.0F / 315 + x2 * (62.0F / 2835))));
  return x2 < 0.09F ? series : 2.0F * Sigmoid(2.0F * x) - 1.0F;
}

// The standard normal distribution function, to 1.5e-7 (Abramowitz and Stegun, formula 7.1.26).
FP8SERVE_HOST_DEVICE float NormalCdf(float x) {
  const float z = BitCast<float>(MagnitudeBits(x)) * 0.70710678F;
  const float t = Reciprocal(1.0F + 0.3275911F * z);
  const float polynomial =
      t * (0.254829592F +
           t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
  const float tail = 0.5F * polynomial * Exp(-z * z);
  return x < 0.0F ? tail : 1.0F - tail;
}

}  // namespace fp8serve
