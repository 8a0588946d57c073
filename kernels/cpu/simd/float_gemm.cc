// The GEMM for every dtype: weights become floats, and each output is one chain of FMAs per block.

#include "kernels/cpu/simd/gemm_loop.h"
#include "kernels/cpu/simd/kernels.h"

namespace fp8serve::cpu::FP8SERVE_SIMD {
namespace {

// Above this many rows, decoding in registers would spill them.
constexpr int kStreamedFloatRows = kTileRows == 6 ? 4 : 1;

// A decoded E4M3 weight times this is its value.
constexpr float kE4M3Unit = kLanes == 1 ? 1.0F : 256.0F;

// Two vectors of outputs for two inputs: low[0] and high[0] belong to the first input.
struct WeightQuad {
  Floats low[2];
  Floats high[2];
};

// `pair` points at the two inputs' weights in a panel.
template <class T>
HWY_INLINE WeightQuad LoadQuad(const T* pair, int vector) {
  if constexpr (sizeof(T) > 1) {
    const T* from = pair + vector * kLanes;
    return {{LoadFloats(from), LoadFloats(from + kPanelWidth)},
            {LoadFloats(from + kLanes), LoadFloats(from + kPanelWidth + kLanes)}};
  } else {
    const T* from = pair + 2 * vector * kLanes;
#if HWY_TARGET == HWY_SCALAR
    return {{LoadFloats(from), LoadFloats(from + 1)}, {LoadFloats(from + 2), LoadFloats(from + 3)}};
#else
    constexpr hn::Repartition<int16_t, FloatTag> kUnits;
    const auto units = hn::LoadU(kUnits, reinterpret_cast<const int16_t*>(from));
    const auto half_bits = [&](auto codes_on_top) {
      if constexpr (std::is_same_v<T, Fp8E4M3>) {
        return hn::And(hn::ShiftRight<1>(codes_on_top), hn::Set(kUnits, kE4M3HalfMask));
      } else {
        return hn::And(codes_on_top, hn::Set(kUnits, static_cast<int16_t>(0xFF00)));
      }
    };
    const auto first = half_bits(hn::ShiftLeft<8>(units));
    const auto second = half_bits(units);
    return {
        {FromHalfBits(hn::LowerHalf(kShorts, first)), FromHalfBits(hn::LowerHalf(kShorts, second))},
        {FromHalfBits(hn::UpperHalf(kShorts, first)),
         FromHalfBits(hn::UpperHalf(kShorts, second))}};
#endif
  }
}

template <int kRows>
struct FloatSums {
  HWY_INLINE FloatSums() {
    FP8SERVE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FP8SERVE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) at[r][v] = Zeros();
    }
  }

  HWY_INLINE void AddTo(const Tile& tile) const {
    FP8SERVE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FP8SERVE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) AddToSums(tile, r, v, at[r][v]);
    }
  }

  Floats at[kRows][kTileVectors];
};

template <int kRows, class T>
HWY_NOINLINE void MultiplyPackedFloats(const Tile tile) {
  const auto* x = static_cast<const float*>(tile.values);
  const auto* pair = static_cast<const T*>(tile.weights);
  FloatSums<kRows> sums;
  for (int64_t k = 0; k < tile.depth; k += 2, pair += 2 * kPanelWidth) {
    PrefetchStream<2 * kPanelWidth * sizeof(T)>(pair);
    FP8SERVE_UNROLL
    for (int v = 0; v < kTileVectors; v += 2) {
      const WeightQuad quad = LoadQuad(pair, v);
      FP8SERVE_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        const int r = i / 2;
        const Floats value = Splat(x[r * tile.value_stride + k + i % 2]);
        sums.at[r][v] = hn::MulAdd(value, quad.low[i % 2], sums.at[r][v]);
        sums.at[r][v + 1] = hn::MulAdd(value, quad.high[i % 2], sums.at[r][v + 1]);
      }
    }
  }
  sums.AddTo(tile);
}

template <int kRows>
HWY_NOINLINE void MultiplyDecodedFloats(const Tile tile) {
  const auto* x = static_cast<const float*>(tile.values);
  const auto* weights = static_cast<const float*>(tile.weights);
  FloatSums<kRows> sums;
#pragma GCC unroll 2
  for (int64_t k = 0; k < tile.depth; ++k, weights += kPanelWidth) {
    if (kLanes > 1) PrefetchToL2(tile.upcoming + k * (kCacheLine / 2));
    FP8SERVE_UNROLL
    for (int i = 0; i < kRows * kTileVectors; ++i) {
      // The operand of which there are fewer stays in registers.
      const int r = kRows < kTileVectors ? i % kRows : i / kTileVectors;
      const int v = kRows < kTileVectors ? i / kRows : i % kTileVectors;
      sums.at[r][v] = hn::MulAdd(Splat(x[r * tile.value_stride + k]),
                                 LoadFloats(weights + v * kLanes), sums.at[r][v]);
    }
  }
  sums.AddTo(tile);
}

template <class T>
void DecodeToFloats(const T* pair, int64_t depth, float* to) {
  for (int64_t k = 0; k < depth; k += 2, pair += 2 * kPanelWidth, to += 2 * kPanelWidth) {
    FP8SERVE_UNROLL
    for (int v = 0; v < kTileVectors; v += 2) {
      const WeightQuad quad = LoadQuad(pair, v);
      FP8SERVE_UNROLL
      for (int i = 0; i < 2; ++i) {
        StoreFloats(quad.low[i], to + i * kPanelWidth + v * kLanes);
        StoreFloats(quad.high[i], to + i * kPanelWidth + (v + 1) * kLanes);
      }
    }
  }
}

class FloatArithmetic {
 public:
  using Value = float;
  static constexpr int kRows = kTileRows;

  explicit FloatArithmetic(const GemmJob& job)
      : dtype_(job.weight->dtype),
        rounding_(IsFp8(dtype_) || dtype_ == job.op->input.dtype ? DType::kFp32
                                                                 : job.op->input.dtype) {}

  static int64_t RowPitch(const PackedWeight& weight) { return weight.block_depth; }

  bool Streams(int64_t rows) const {
    return rows <= kStreamedFloatRows && rounding_ == DType::kFp32;
  }

  void MultiplyPacked(int64_t rows, const Tile& tile) const {
    VisitStorageType(dtype_, [&]<class T>(T) {
      VisitCount<kStreamedFloatRows>(rows,
                                     [&](auto count) { MultiplyPackedFloats<count, T>(tile); });
    });
  }

  const void* Decode(const void* block, int64_t depth, float* buffer) const {
    if (dtype_ == DType::kFp32 && rounding_ == DType::kFp32) return block;
    VisitStorageType(
        dtype_, [&]<class T>(T) { DecodeToFloats(static_cast<const T*>(block), depth, buffer); });
    RoundTo(rounding_, buffer, depth * kPanelWidth);
    return buffer;
  }

  static void MultiplyDecoded(int64_t rows, const Tile& tile) {
    VisitCount<kTileRows>(rows, [&](auto count) { MultiplyDecodedFloats<count>(tile); });
  }

 private:
  DType dtype_;
  DType rounding_;  // what the weights are rounded to; FP32 leaves them as they are
};

}  // namespace

void PrepareFloats(const GemmJob& job, Range rows) {
  const PackedWeight& weight = *job.weight;
  const Matrix& input = job.op->input.present() ? job.op->input : job.op->quantized_input.codes;
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    PrepareScales(job, i, weight.dtype == DType::kFp8E4M3 ? kE4M3Unit : 1.0F);
    for (int64_t block = 0; block < weight.blocks; ++block) {
      const int64_t column = block * weight.block_depth;
      const int64_t depth = weight.DepthOf(block);
      float* to = static_cast<float*>(job.values) + (block * job.count + i) * weight.block_depth;
      Widen(input.dtype, input.At(job.rows[i], column), depth, 1.0F, to);
      if (weight.column_factors == nullptr) continue;
      for (int64_t k = 0; k < depth; k += kLanes) {
        const Floats factors = LoadFloats(weight.column_factors + column + k);
        StoreFloats(hn::Mul(LoadFloats(to + k), factors), to + k);
      }
    }
  }
}

void MultiplyFloats(const GemmJob& job, Range rows, Range panels, float* scratch) {
  MultiplyPanels(FloatArithmetic(job), job, rows, panels, scratch);
}

}  // namespace fp8serve::cpu::FP8SERVE_SIMD
