// The GEMM for every dtype: weights become floats, and each output is one chain of FMAs per block.

#include "kernels/cpu/simd/gemm_loop.h"
#include "kernels/cpu/simd/kernels.h"

namespace fp8serve::cpu::FP8SERVE_SIMD {
namespace {

// Above this many rows, decoding in registers would spill them.
constexpr int kStreamedFloatRows = kTileRows == 6 ? 4 : 2;

// A decoded E4M3 weight times this is its value.
constexpr float kE4M3Unit = kLanes == 1 ? 1.0F : 256.0F;

// Turns two inputs' FP8 weights from [kPanelWidth][2] into [2][kPanelWidth].
template <class T, class Wide>
HWY_INLINE void SplitPair(const T* pair, Wide* to) {
#if HWY_TARGET == HWY_SCALAR
  for (int64_t i = 0; i < 2 * kPanelWidth; ++i) to[i % 2 * kPanelWidth + i / 2] = ToFloat(pair[i]);
#else
  constexpr hn::Repartition<int16_t, FloatTag> kUnits;
  const auto store_halves = [&](auto codes_on_top, Wide* halves) {
    const auto bits = std::is_same_v<T, Fp8E4M3>
                          ? hn::And(hn::ShiftRight<1>(codes_on_top), hn::Set(kUnits, kE4M3HalfMask))
                          : hn::And(codes_on_top, hn::Set(kUnits, static_cast<int16_t>(0xFF00)));
    hn::Store(bits, kUnits, reinterpret_cast<int16_t*>(halves));
  };
  FP8SERVE_UNROLL
  for (int64_t i = 0; i < kPanelWidth; i += 2 * kLanes) {
    const auto units = hn::LoadU(kUnits, reinterpret_cast<const int16_t*>(pair) + i);
    store_halves(hn::ShiftLeft<8>(units), to + i);
    store_halves(units, to + kPanelWidth + i);
  }
#endif
}

// Blocks are read this many inputs at a time.
constexpr int64_t kSlabDepth = 16;

// Calls visit(k, weights) for each input of a block, with its kPanelWidth weights in a type that
// LoadFloats takes. FP8 becomes FP16 by way of memory: converting from there needs no shuffle.
template <bool kPrefetch, class T, class Visitor>
HWY_INLINE void ForEachInput(const T* slab, int64_t depth, const Visitor& visit) {
  using Wide = std::conditional_t<(sizeof(T) > 1), T, std::conditional_t<kLanes == 1, float, Fp16>>;
  HWY_ALIGN Wide widened[sizeof(T) > 1 ? 1 : kSlabDepth * kPanelWidth];
  for (int64_t first = 0; first < depth; first += kSlabDepth, slab += kSlabDepth * kPanelWidth) {
    const Wide* weights = widened;
    if constexpr (sizeof(T) > 1) {
      weights = slab;
    } else {
#pragma GCC unroll 4
      for (int64_t pair = 0; pair < kSlabDepth * kPanelWidth; pair += 2 * kPanelWidth) {
        if (kPrefetch) PrefetchStream<2 * kPanelWidth>(slab + pair);
        SplitPair(slab + pair, widened + pair);
      }
    }
#pragma GCC unroll 2
    for (int64_t k = 0; k < kSlabDepth; ++k, weights += kPanelWidth) {
      if (kPrefetch && sizeof(T) > 1) PrefetchStream<kPanelWidth * sizeof(T)>(weights);
      visit(first + k, weights);
    }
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
  FloatSums<kRows> sums;
  ForEachInput<true>(static_cast<const T*>(tile.weights), tile.depth, [&](int64_t k, auto* from) {
    FP8SERVE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats weights = LoadFloats(from + v * kLanes);
      FP8SERVE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        sums.at[r][v] = hn::MulAdd(Splat(x[r * tile.value_stride + k]), weights, sums.at[r][v]);
      }
    }
  });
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
void DecodeToFloats(const T* block, int64_t depth, float* to) {
  ForEachInput<false>(block, depth, [to](int64_t k, auto* from) {
    FP8SERVE_UNROLL
    for (int64_t i = 0; i < kPanelWidth; i += kLanes) {
      StoreFloats(LoadFloats(from + i), to + k * kPanelWidth + i);
    }
  });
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
