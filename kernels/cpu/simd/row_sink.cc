// The end of every row-wise operation: the check of the result, its store and its FP8 cast.

#include "kernels/cpu/simd/kernels.h"

namespace fp8serve::cpu::FP8SERVE_SIMD {
namespace {

void CastToE4M3(const float* __restrict values, int64_t count, float scale,
                uint8_t* __restrict codes, CastCounts& counts) {
  uint32_t saturated = 0;
  uint32_t underflowed = 0;
  for (int64_t i = 0; i < count; ++i) {
    const float scaled = values[i] * scale;
    const uint8_t code = FromFloat<Fp8E4M3>(scaled).bits;
    saturated += MagnitudeBits(scaled) > MagnitudeBits(kE4M3SaturationThreshold) ? 1 : 0;
    underflowed += (MagnitudeBits(scaled) <= MagnitudeBits(0x1p-10F) ? 1 : 0) &
                   (MagnitudeBits(values[i]) != 0 ? 1 : 0);
    codes[i] = code;
  }
  counts.saturated += saturated;
  counts.underflowed += underflowed;
}

CastCounts CastRow(const RowSink& sink, float shared_scale, int64_t row, const float* values,
                   int64_t columns, float amax) {
  const QuantizedMatrix& quantized = sink.quantized;
  auto* codes = static_cast<uint8_t*>(quantized.codes.At(row));
  const int64_t padded = PaddedColumns(columns);
  CastCounts counts;
  if (quantized.token_inverse_scales == nullptr) {
    CastToE4M3(values, padded, shared_scale, codes, counts);
    return counts;
  }
  const int64_t blocks = CeilDiv(columns, quantized.block_columns);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t begin = block * quantized.block_columns;
    const int64_t count = block + 1 < blocks ? quantized.block_columns : padded - begin;
    if (blocks > 1) amax = BitCast<float>(LargestMagnitude(values + begin, count));
    const float scale = ScaleForAmax(Min(amax, sink.amax_bound));
    quantized.token_inverse_scales[row * blocks + block] = 1.0F / scale;
    CastToE4M3(values + begin, count, scale, codes + begin, counts);
  }
  return counts;
}

}  // namespace

void SinkRow(const RowSink& sink, uint32_t fault, const RowPass& pass, int64_t row, float* values,
             int64_t columns) {
  const bool stores = sink.values.present();
  const bool casts = sink.quantized.codes.present();
  if (!stores && !casts) return;
  const int64_t padded = PaddedColumns(columns);
  for (int64_t i = columns; i < padded; ++i) values[i] = 0.0F;

  const uint32_t largest = LargestMagnitude(values, padded);
  if (!FitsIn(stores ? sink.values.dtype : DType::kFp32, largest)) {
    ReportFault(pass.reports[row], fault);
  }
  if (stores && !pass.recast) Narrow(values, padded, 1.0F, sink.values.dtype, sink.values.At(row));
  if (!casts) return;

  // A faulty row must not spoil the others' codes through the guard's scale.
  const float amax = largest < kInfinityBits ? BitCast<float>(largest) : 0.0F;
  const CastCounts counts = CastRow(sink, pass.scale, row, values, columns, amax);
  CastTally& tally = *pass.tally;
  tally.amax = Max(tally.amax, amax);
  tally.counts.saturated += counts.saturated;
  tally.counts.underflowed += counts.underflowed;
  if (!sink.rule.guard) pass.reports[row].saturated += counts.saturated;
}

}  // namespace fp8serve::cpu::FP8SERVE_SIMD
