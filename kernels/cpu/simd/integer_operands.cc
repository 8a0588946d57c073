// Scales weights and activations for the integer GEMM, and declines the rows that it would get
// wrong. E4M3 spans 18 bits, so values far below their block's largest are rounded.

#include "kernels/cpu/simd/gemm_loop.h"
#include "kernels/cpu/simd/kernels.h"

namespace fp8serve::cpu::FP8SERVE_SIMD {
namespace {

// The most relative L2 error that a row's rounding may be expected to cause. The estimate takes
// errors as independent. If all 256 of a block had one sign it would be 16 times too low, which
// still meets the 5e-3 that a GEMM must.
constexpr float kToleratedError = 3e-4F;

// Rounding adds at most 0.5 * sqrt(kMaxBlockDepth) to a block's norm; the rest is for FP32's sums.
constexpr float kNormSlack = 10.0F;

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

// One block of one row, as integers.
class ActivationBlock {
 public:
  // `norm_limit` bounds the integers' L2 norm. A NaN code leads to NaN energies.
  HWY_INLINE ActivationBlock(const Fp8E4M3* codes, const float* column_factors, int64_t depth,
                             float norm_limit)
      : depth_(depth) {
    Floats squares[2] = {Zeros(), Zeros()};
    for (int64_t k = 0; k < depth; k += 16) {
      FP8SERVE_UNROLL
      for (int64_t j = 0; j < 16; j += kLanes) {
        const Floats x = hn::Mul(LoadFloats(codes + k + j), LoadFloats(column_factors + k + j));
        squares[j / kLanes] = hn::MulAdd(x, x, squares[j / kLanes]);
        StoreFloats(x, value_squares_ + k + j);
      }
    }
    const float norm = __builtin_sqrtf(SumOf(hn::Add(squares[0], squares[1])));
    multiplier_ = norm > 0.0F ? PowerOfTwoBelow((norm_limit - kNormSlack) / norm) : 1.0F;
  }

  float multiplier() const { return multiplier_; }

  HWY_INLINE void Store(int16_t* to) {
    const Floats multiplier = Splat(multiplier_);
    for (int64_t k = 0; k < depth_; k += kLanes) {
      const Floats x = hn::Mul(LoadFloats(value_squares_ + k), multiplier);
      const auto integers = Pairs{RoundToIntegers(x)};
      hn::StoreU(hn::DemoteTo(kShorts, integers), kShorts, to + k);
      StoreFloats(Square(x), value_squares_ + k);
      StoreFloats(Square(hn::Sub(x, hn::ConvertTo(kFloats, integers))), error_squares_ + k);
    }
  }

  // After Store: the expected square of the error, less the one that is tolerated, in units of the
  // integers. `signal` and `error` are the weight's column energies.
  HWY_INLINE float ExcessError(const float* signal, const float* error) const {
    Floats sums[3] = {Zeros(), Zeros(), Zeros()};
    for (int64_t k = 0; k < depth_; k += kLanes) {
      const Floats squares = LoadFloats(value_squares_ + k);
      sums[0] = hn::MulAdd(squares, LoadFloats(signal + k), sums[0]);
      sums[1] = hn::MulAdd(squares, LoadFloats(error + k), sums[1]);
      sums[2] = hn::MulAdd(LoadFloats(error_squares_ + k), LoadFloats(signal + k), sums[2]);
    }
    return SumOf(hn::NegMulAdd(sums[0], Splat(kToleratedError * kToleratedError),
                               hn::Add(sums[1], sums[2])));
  }

 private:
  using Pairs = hn::Vec<decltype(kInts)>;

  // Highway's NearestInt spends several instructions on overflow, which cannot happen here.
  static HWY_INLINE decltype(Pairs::raw) RoundToIntegers(Floats values) {
#if HWY_TARGET == HWY_AVX2
    return _mm256_cvtps_epi32(values.raw);
#else
    return _mm512_cvtps_epi32(values.raw);
#endif
  }

  int64_t depth_;
  float multiplier_;
  HWY_ALIGN float value_squares_[kMaxBlockDepth];  // until Store, the values themselves
  HWY_ALIGN float error_squares_[kMaxBlockDepth];
};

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
    StoreFloats(hn::MulAdd(Square(lost), weight, LoadFloats(error + k)), error + k);
  }
  *piece.block_norm = Max(*piece.block_norm, __builtin_sqrtf(SumOf(squares)) + kNormSlack);
  return inverse;
}

void PrepareIntegers(const GemmJob& job, Range rows) {
  const PackedWeight& weight = *job.weight;
  const IntegerProfile& profile = *job.profile;
  const Matrix& codes = job.op->quantized_input.codes;
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    PrepareScales(job, i, 1.0F / kIntegerUnit);
    float excess[kMaxIntegerParts] = {};
    for (int64_t block = 0; block < weight.blocks; ++block) {
      const int64_t column = block * weight.block_depth;
      const int64_t place = block * job.count + i;
      // No dot product exceeds the product of the norms, nor any element its norm.
      const float norm_limit = 0x1p31F / Max(profile.block_norms[block], 0x1p16F);
      ActivationBlock integers(static_cast<const Fp8E4M3*>(codes.At(job.rows[i], column)),
                               weight.column_factors + column, weight.DepthOf(block), norm_limit);
      integers.Store(static_cast<int16_t*>(job.values) + place * kIntegerRowPitch);
      const float factor = job.block_factors[place] /= integers.multiplier();
      for (int64_t part = 0; part < profile.parts; ++part) {
        const float* signal = profile.column_energies + part * 2 * weight.padded_inputs + column;
        excess[part] +=
            integers.ExcessError(signal, signal + weight.padded_inputs) * factor * factor;
      }
    }
    // A NaN fails this test, as does a row whose energies are out of FP32's range.
    bool accurate = true;
    for (int64_t part = 0; part < profile.parts; ++part) {
      accurate &= excess[part] < 0.0F && IsFinite(excess[part]);
    }
    job.declined[i] = !accurate;
  }
}

}  // namespace fp8serve::cpu::FP8SERVE_SIMD
