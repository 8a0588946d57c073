#pragma once

// Vectors of floats for the instruction set that is being compiled.
//
// Everything under simd/ is compiled once for each set, into the namespace FP8SERVE_SIMD. It must
// not instantiate library code that could be emitted out of line (containers, algorithms): the
// linker keeps one copy of that, and might keep one with instructions that the CPU lacks.

#include <hwy/highway.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/float_formats.h"

namespace fp8serve::cpu::FP8SERVE_SIMD {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Floats = hn::Vec<FloatTag>;
inline constexpr FloatTag kFloats;
inline constexpr hn::RebindToSigned<FloatTag> kInts;
inline constexpr hn::RebindToUnsigned<FloatTag> kBits;
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);
static_assert(16 % kLanes == 0, "padded rows must hold whole vectors");

// The register tile of matrix products: kTileRows x kTileVectors sums, and room for the operands.
inline constexpr int kTileVectors = kLanes == 1 ? 8 : 4;
inline constexpr int kTileRows = HWY_TARGET == HWY_AVX2 || kLanes == 1 ? 3 : 6;
inline constexpr int64_t kPanelWidth = kTileVectors * kLanes;

inline constexpr int64_t kCacheLine = 64;

#define FP8SERVE_UNROLL _Pragma("GCC unroll 32")

// Calls `visitor` with `count`, 1 to kMost, as a compile-time constant.
template <int kMost, class Visitor>
HWY_INLINE void VisitCount(int64_t count, const Visitor& visitor) {
  if constexpr (kMost > 1) {
    if (count < kMost) return VisitCount<kMost - 1>(count, visitor);
  }
  visitor(std::integral_constant<int, kMost>{});
}

HWY_INLINE Floats Splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats Zeros() { return hn::Zero(kFloats); }
HWY_INLINE float SumOf(Floats values) { return hn::GetLane(hn::SumOfLanes(kFloats, values)); }

// One element at any alignment.
template <class T>
HWY_INLINE float LoadOne(const T* from) {
  T value;
  std::memcpy(&value, static_cast<const void*>(from), sizeof(T));
  return ToFloat(value);
}

template <class T>
HWY_INLINE void StoreOne(float value, T* to) {
  const T narrowed = FromFloat<T>(value);
  std::memcpy(static_cast<void*>(to), &narrowed, sizeof(T));
}

// LoadFloats and StoreFloats convert kLanes elements at any alignment, as ToFloat and FromFloat do.
#if HWY_TARGET == HWY_SCALAR

template <class T>
HWY_INLINE Floats LoadFloats(const T* from) {
  return Splat(LoadOne(from));
}

template <class T>
HWY_INLINE void StoreFloats(Floats values, T* to) {
  StoreOne(hn::GetLane(values), to);
}

HWY_INLINE void TransposeSquare(Floats (&/*rows*/)[kLanes]) {}

#else

inline constexpr hn::Rebind<int16_t, FloatTag> kShorts;
inline constexpr hn::Rebind<uint16_t, FloatTag> kShortBits;
inline constexpr hn::Rebind<hwy::float16_t, FloatTag> kHalves;
inline constexpr hn::Rebind<int8_t, FloatTag> kBytes;

template <class Shorts>
HWY_INLINE Floats FromHalfBits(Shorts bits) {
  return hn::PromoteTo(kFloats, hn::BitCast(kHalves, bits));
}

// An E4M3 code's sign in bit 15 and the rest in bits 13 to 7 is the code's value / 256 as FP16.
inline constexpr auto kE4M3HalfMask = static_cast<int16_t>(0xBF80);

// The values / 256; NaN comes out as 480 / 256.
HWY_INLINE Floats LoadScaledE4M3(const void* from) {
  const auto codes = hn::PromoteTo(kShorts, hn::LoadU(kBytes, static_cast<const int8_t*>(from)));
  return FromHalfBits(hn::And(hn::ShiftLeft<7>(codes), hn::Set(kShorts, kE4M3HalfMask)));
}

HWY_INLINE Floats LoadFloats(const float* from) { return hn::LoadU(kFloats, from); }

HWY_INLINE Floats LoadFloats(const Fp16* from) {
  return FromHalfBits(hn::LoadU(kShortBits, reinterpret_cast<const uint16_t*>(from)));
}

HWY_INLINE Floats LoadFloats(const Bf16* from) {
  const auto bits = hn::LoadU(kShortBits, reinterpret_cast<const uint16_t*>(from));
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kBits, bits)));
}

HWY_INLINE Floats LoadFloats(const Fp8E4M3* from) {
  const Floats values = hn::Mul(LoadScaledE4M3(from), Splat(256.0F));
  return hn::IfThenElse(hn::Gt(hn::Abs(values), Splat(kE4M3Max)), hn::NaN(kFloats), values);
}

HWY_INLINE Floats LoadFloats(const Fp8E5M2* from) {
  const auto codes = hn::LoadU(kBytes, reinterpret_cast<const int8_t*>(from));
  return FromHalfBits(hn::ShiftLeft<8>(hn::PromoteTo(kShorts, codes)));
}

HWY_INLINE void StoreFloats(Floats values, float* to) { hn::StoreU(values, kFloats, to); }

HWY_INLINE void StoreFloats(Floats values, Fp16* to) {
  const Floats nan = hn::BitCast(kFloats, hn::Set(kBits, 0x7FFFFFFFU));
  const auto halves = hn::DemoteTo(kHalves, hn::IfThenElse(hn::IsNaN(values), nan, values));
  hn::StoreU(hn::BitCast(kShortBits, halves), kShortBits, reinterpret_cast<uint16_t*>(to));
}

HWY_INLINE void StoreFloats(Floats values, Bf16* to) {
  const auto bits = hn::BitCast(kBits, values);
  const auto half_step = hn::Set(kBits, 0x7FFFU);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kBits, 1U));
  const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, half_step), odd));
  const auto codes = hn::IfThenElse(hn::RebindMask(kBits, hn::IsNaN(values)), half_step, rounded);
  hn::StoreU(hn::DemoteTo(kShortBits, hn::BitCast(kInts, codes)), kShortBits,
             reinterpret_cast<uint16_t*>(to));
}

// The codes of the values, which must not be NaN, each in the low byte of a lane.
HWY_INLINE auto E4M3Codes(Floats values) {
  const auto magnitude =
      hn::Min(hn::BitCast(kInts, hn::Abs(values)), hn::BitCast(kInts, Splat(kE4M3Max)));
  const auto binade = hn::Max(hn::And(magnitude, hn::Set(kInts, kInfinityBits)),
                              hn::BitCast(kInts, Splat(0x1p-6F)));
  // The last place of 2^20 times the binade is E4M3's step there, so the sum's low bits count
  // steps. Its exponent supplies the rest of the code, once the low bits of 2^20 cancel its bias.
  const auto anchor = hn::Add(binade, hn::Set(kInts, (20 << 23) + (-8 * (121 + 20) & 0xFF)));
  const auto sum =
      hn::BitCast(kBits, hn::Add(hn::BitCast(kFloats, magnitude), hn::BitCast(kFloats, anchor)));
  const auto sign = hn::And(hn::ShiftRight<24>(hn::BitCast(kBits, values)), hn::Set(kBits, 0x80U));
  return hn::Add(hn::Add(sum, hn::ShiftRight<20>(sum)), sign);
}

template <class Bits>
HWY_INLINE void StoreLowBytes(Bits bits, void* to) {
  constexpr hn::Rebind<uint8_t, FloatTag> kByteBits;
  hn::StoreU(hn::TruncateTo(kByteBits, bits), kByteBits, static_cast<uint8_t*>(to));
}

HWY_INLINE void StoreFloats(Floats values, Fp8E4M3* to) {
  const auto nan = hn::RebindMask(kBits, hn::IsNaN(values));
  StoreLowBytes(hn::IfThenElse(nan, hn::Set(kBits, 0x7FU), E4M3Codes(values)), to);
}

// Separating even from odd elements log2(kLanes) times transposes a square.
HWY_INLINE void TransposeSquare(Floats (&rows)[kLanes]) {
  FP8SERVE_UNROLL
  for (int64_t round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
    FP8SERVE_UNROLL
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(kFloats, rows[2 * i + 1], rows[2 * i]);
      next[kLanes / 2 + i] = hn::ConcatOdd(kFloats, rows[2 * i + 1], rows[2 * i]);
    }
    FP8SERVE_UNROLL
    for (int64_t i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

#endif

// Whether a magnitude, given as MagnitudeBits, is finite once stored as `dtype`.
HWY_INLINE bool FitsIn(DType dtype, uint32_t magnitude) {
  constexpr uint32_t kFp16Overflow = 0x477FF000U;  // 65520
  constexpr uint32_t kBf16Overflow = 0x7F7F8000U;
  if (dtype == DType::kFp16) return magnitude < kFp16Overflow;
  return magnitude < (dtype == DType::kBf16 ? kBf16Overflow : kInfinityBits);
}

}  // namespace fp8serve::cpu::FP8SERVE_SIMD
