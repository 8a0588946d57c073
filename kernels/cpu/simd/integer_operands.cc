// Scales weights and activations for the integer GEMM, and declines the rows that it would get
// wrong. E4M3 spans 18 bits, so values far below their block's largest are rounded.

#include "kernels/cpu/simd/gemm_loop.h"
#include "kernels/cpu/simd/kernels.h"

namespace fp8serve::cpu::FP8SERVE_SIMD {
namespace {

// Rounding adds at most 0.5 * sqrt(kMaxBlockDepth) to a block's norm; the rest is for FP32's sums.
constexpr float kNormSlack = 10.0F;

// The most relative L2 error that a row's rounding may be expected to cause. The estimate takes
// errors as independent. If all 256 of a block had one sign it would be 16 times too low, which
// still meets the 5e-3 that a GEMM must.
constexpr float kToleratedError = 3e-4F;

// The largest power of two up to a positive, normal `value`.
HWY_INLINE float PowerOfTwoBelow(float value) {
  return BitCast<float>(BitCast<uint32_t>(value) & kInfinityBits);
}

HWY_INLINE Floats Square(Floats values) { return hn::Mul(values, values); }

// The inverse of LoadScaledE4M3, for values that are exact.
HWY_INLINE void StoreScaledE4M3(Floats values, uint8_t* to) {
  const auto bits = hn::BitCast(kShorts, hn::DemoteTo(kHalves, values));
  const auto magnitude = hn::And(hn::ShiftRight<7>(bits), hn::Set(kShorts, 0x7F));
  const auto sign = hn::And(hn::ShiftRight<8>(bits), hn::Set(kShorts, -0x80));
  hn::StoreU(hn::DemoteTo(kBytes, hn::Or(sign, magnitude)), kBytes, reinterpret_cast<int8_t*>(to));
}

// Highway's NearestInt spends several instructions on overflow, which cannot happen here.
HWY_INLINE hn::Vec<decltype(kInts)> RoundToIntegers(Floats values) {
#if HWY_TARGET == HWY_AVX2
  return {_mm256_cvtps_epi32(values.raw)};
#else
  return {_mm512_cvtps_epi32(values.raw)};
#endif
}

// Sets values[k] to codes[k] / 256 * factors[k], and returns their L2 norm, or NaN for a NaN code.
HWY_INLINE float LoadActivations(const void* codes, const float* factors, int64_t depth,
                                 float* values) {
  // By way of memory, since AMD's cores convert halves faster from there than from registers.
  constexpr hn::FixedTag<int16_t, 16> kUnits;
  constexpr hn::Rebind<int8_t, decltype(kUnits)> kCodes;
  HWY_ALIGN Fp16 halves[kMaxBlockDepth];
  auto largest = hn::Zero(kUnits);
  for (int64_t k = 0; k < depth; k += 16) {
    const auto units =
        hn::PromoteTo(kUnits, hn::LoadU(kCodes, static_cast<const int8_t*>(codes) + k));
    largest = hn::Max(largest, hn::And(units, hn::Set(kUnits, 0x7F)));
    hn::Store(hn::And(hn::ShiftLeft<7>(units), hn::Set(kUnits, kE4M3HalfMask)), kUnits,
              reinterpret_cast<int16_t*>(halves + k));
  }
  if (!hn::AllFalse(kUnits, hn::Eq(largest, hn::Set(kUnits, 0x7F)))) return __builtin_nanf("");
  Floats squares[2] = {Zeros(), Zeros()};
  for (int64_t k = 0; k < depth; k += 16) {
    FP8SERVE_UNROLL
    for (int64_t j = 0; j < 16; j += kLanes) {
      const Floats x = hn::Mul(LoadFloats(halves + k + j), LoadFloats(factors + k + j));
      squares[j / kLanes] = hn::MulAdd(x, x, squares[j / kLanes]);
      StoreFloats(x, values + k + j);
    }
  }
  return __builtin_sqrtf(SumOf(hn::Add(squares[0], squares[1])));
}

// Returns whether, in every part of the weight, the row's expected error is tolerable.
template <int kParts>
bool PrepareIntegerRow(const GemmJob& job, int64_t i) {
  const PackedWeight& weight = *job.weight;
  const int64_t pitch = weight.padded_inputs;
  PrepareScales(job, i, 256.0F / kIntegerUnit);
  Floats excess[kParts];  // of the squared error over the tolerated one
  for (Floats& sum : excess) sum = Zeros();
  for (int64_t block = 0; block < weight.blocks; ++block) {
    const int64_t column = block * weight.block_depth;
    const int64_t depth = weight.DepthOf(block);
    const int64_t place = block * job.count + i;
    HWY_ALIGN float values[kMaxBlockDepth];
    const float norm = LoadActivations(job.op->quantized_input.codes.At(job.rows[i], column),
                                       weight.column_factors + column, depth, values);
    if (!IsFinite(norm)) return false;
    // No dot product exceeds the product of the norms, nor any element its norm.
    const float norm_limit = 0x1p31F / Max(job.profile->block_norms[block], 0x1p16F) - kNormSlack;
    const float multiplier = norm > 0.0F ? PowerOfTwoBelow(norm_limit / norm) : 1.0F;

    int16_t* to = static_cast<int16_t*>(job.values) + place * kIntegerRowPitch;
    const float* energies = job.profile->column_energies + column;
    Floats sums[2 * kParts];
    for (Floats& sum : sums) sum = Zeros();
    for (int64_t k = 0; k < depth; k += kLanes) {
      const Floats x = hn::Mul(LoadFloats(values + k), Splat(multiplier));
      const auto integers = RoundToIntegers(x);
      hn::StoreU(hn::DemoteTo(kShorts, integers), kShorts, to + k);
      const Floats squares[2] = {Square(hn::Sub(x, hn::ConvertTo(kFloats, integers))), Square(x)};
      FP8SERVE_UNROLL
      for (int j = 0; j < 2 * kParts; ++j) {
        sums[j] = hn::MulAdd(squares[j % 2], LoadFloats(energies + j * pitch + k), sums[j]);
      }
    }
    const Floats factor = Splat(job.block_factors[place] /= multiplier);
    FP8SERVE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Floats sum = hn::Add(sums[2 * part], sums[2 * part + 1]);
      excess[part] = hn::MulAdd(hn::Mul(sum, factor), factor, excess[part]);
    }
  }
  // A row whose energies are out of FP32's range fails too.
  for (const Floats sums : excess) {
    const float total = SumOf(sums);
    if (!IsFinite(total) || total >= 0.0F) return false;
  }
  return true;
}

}  // namespace

void RaiseColumnMaxima(const uint8_t* __restrict codes, int64_t count, uint8_t* __restrict maxima) {
  for (int64_t i = 0; i < count; ++i) maxima[i] = Max<uint8_t>(maxima[i], codes[i] & 0x7F);
}

float NormalizeWeightPiece(const WeightPiece& piece) {
  const int64_t depth = piece.depth;
  HWY_ALIGN float values[kMaxBlockDepth];  // over 256, and so below 2
  Floats largest = Zeros();
  for (int64_t k = 0; k < depth; k += kLanes) {
    const Floats w = hn::Mul(LoadScaledE4M3(piece.codes + k), LoadFloats(piece.column_gains + k));
    largest = hn::Max(largest, hn::Abs(w));
    StoreFloats(w, values + k);
  }
  const float top = hn::GetLane(hn::MaxOfLanes(kFloats, largest));
  if (top == 0.0F) return 1.0F;
  const float inverse = PowerOfTwoBelow(top);

  const Floats gain = Splat(1.0F / inverse);
  const Floats weight = Square(Splat(piece.relative_scale * inverse));
  uint8_t* const codes = piece.codes;
  float* const signal = piece.signal_energies;
  float* const error = piece.error_energies;
  Floats squares = Zeros();
  for (int64_t k = 0; k < depth; k += kLanes) {
    const Floats w = hn::Mul(LoadFloats(values + k), gain);
    StoreScaledE4M3(w, codes + k);
    const Floats exact = hn::Mul(w, Splat(256.0F * kIntegerUnit));
    const Floats lost = hn::Sub(exact, hn::Round(exact));
    squares = hn::Add(squares, Square(exact));
    StoreFloats(hn::MulAdd(Square(exact), weight, LoadFloats(signal + k)), signal + k);
    const Floats excess =
        hn::NegMulAdd(Square(exact), Splat(kToleratedError * kToleratedError), Square(lost));
    StoreFloats(hn::MulAdd(excess, weight, LoadFloats(error + k)), error + k);
  }
  *piece.block_norm = Max(*piece.block_norm, __builtin_sqrtf(SumOf(squares)) + kNormSlack);
  return inverse;
}

void PrepareIntegers(const GemmJob& job, Range rows) {
  VisitCount<kMaxIntegerParts>(job.profile->parts, [&](auto parts) {
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      job.declined[i] = !PrepareIntegerRow<parts>(job, i);
    }
  });
}

}  // namespace fp8serve::cpu::FP8SERVE_SIMD
