// Attention with an online softmax. Each lane of a vector is one query, so the softmax needs no
// reduction across lanes, and keys and values are read in the layout that they come in.

#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/transpose.h"

namespace fp8serve::cpu::FP8SERVE_SIMD {
namespace {

// Element (i, k) is data[i * row_step + k * depth_step].
struct StridedFloats {
  const float* data;
  int64_t row_step;
  int64_t depth_step;
};

// result[i] = result[i] * carry + sum over k of left(i, k) * right[k], where the rows of `result`
// and `right` are kVectors wide. With no carry the old result is not read.
template <int kRows, int kVectors>
HWY_NOINLINE void MultiplyLanes(const StridedFloats& left, const float* right, int64_t depth,
                                const float* carry, float* result) {
  Floats sums[kRows * kVectors];
  FP8SERVE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FP8SERVE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int i = r * kVectors + v;
      sums[i] = carry == nullptr
                    ? Zeros()
                    : hn::Mul(LoadFloats(result + i * kLanes), LoadFloats(carry + v * kLanes));
    }
  }
  const float* column = left.data;
  for (int64_t k = 0; k < depth; ++k, column += left.depth_step, right += kVectors * kLanes) {
    FP8SERVE_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = kRows < kVectors ? i % kRows : i / kVectors;
      const int v = kRows < kVectors ? i / kRows : i % kVectors;
      Floats& sum = sums[r * kVectors + v];
      sum = hn::MulAdd(Splat(column[r * left.row_step]), LoadFloats(right + v * kLanes), sum);
    }
  }
  FP8SERVE_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) StoreFloats(sums[i], result + i * kLanes);
}

template <int kVectors>
void MultiplyAllLanes(StridedFloats left, int64_t rows, const float* right, int64_t depth,
                      const float* carry, float* result) {
  for (int64_t row = 0; row < rows; row += kTileRows) {
    VisitCount<kTileRows>(rows - row, [&](auto count) {
      MultiplyLanes<count, kVectors>(left, right, depth, carry, result + row * kVectors * kLanes);
    });
    left.data += kTileRows * left.row_step;
  }
}

// e^x for x <= 0, -Inf included, as Exp computes it.
HWY_INLINE Floats ExpOfNegative(Floats x) {
  const Floats rounder = Splat(0x1.8p23F + 127.0F);  // leaves the biased exponent in the low bits
  const Floats shifted = hn::MulAdd(x, Splat(1.44269504F), rounder);
  const Floats exponent = hn::Sub(shifted, rounder);
  const Floats r =
      hn::MulAdd(exponent, Splat(2.12194440e-4F), hn::NegMulAdd(exponent, Splat(0.693359375F), x));
  Floats series = Splat(1.0F / 720);
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, r, Splat(term));
  }
  const Floats power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kBits, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, Splat(-80.0F)), hn::Mul(series, power));
}

// One AttentionTask with up to kVectors * kLanes queries.
template <int kVectors>
class QueryTile {
 public:
  QueryTile(const AttendOp& op, const AttentionTask& task)
      : op_(op),
        task_(task),
        size_(op.head_size),
        padded_size_(RoundUp(size_, kLanes)),
        kv_column_(task.head / (op.heads / op.kv_heads) * size_),
        least_offset_(op.window > 0 ? 1 - op.window : -INT32_MAX),
        most_offset_(op.causal ? 0 : (op.window > 0 ? op.window - 1 : INT32_MAX - 1)),
        queries_(task.scratch),
        results_(queries_ + padded_size_ * kWidth),
        scores_(results_ + padded_size_ * kWidth),
        staging_(scores_ + kAttentionKeyBlock * kWidth) {}

  void Run() {
    LoadQueries();
    const Range keys = VisibleKeys();
    Prefetch(op_.output, task_.queries, task_.head * size_);
    for (int64_t begin = keys.begin; begin < keys.end; begin += kAttentionKeyBlock) {
      const Range block = {begin, Min(begin + kAttentionKeyBlock, keys.end)};
      Stage(op_.key, block, kv_column_);
      Prefetch(op_.value, block, kv_column_);
      MultiplyAllLanes<kVectors>({staging_, padded_size_, 1}, block.size(), queries_, size_,
                                 nullptr, scores_);
      AdjustScores(block);
      UpdateSoftmax(block.size());
      Stage(op_.value, block, kv_column_);
      Prefetch(op_.key, {block.end, Min(block.end + kAttentionKeyBlock, keys.end)}, kv_column_);
      MultiplyAllLanes<kVectors>({staging_, 1, padded_size_}, size_, scores_, block.size(),
                                 begin == keys.begin ? nullptr : carries_, results_);
    }
    StoreResults();
  }

 private:
  static constexpr int64_t kWidth = kVectors * kLanes;

  void LoadQueries() {
    const Range rows = task_.queries;
    if (rows.size() < kWidth || size_ < padded_size_) {
      std::memset(staging_, 0, kWidth * padded_size_ * sizeof(float));
    }
    for (int64_t lane = 0; lane < kWidth; ++lane) {
      columns_[lane] = op_.tokens[Min(rows.begin + lane, rows.end - 1)].column;
      maxima_[lane] = -kFloatMax;
      totals_[lane] = 0.0F;
      probes_[lane] = 0.0F;
    }
    Stage(op_.query, rows, task_.head * size_);
    Transpose(staging_, padded_size_, kWidth, padded_size_, queries_, kWidth);
  }

  Range VisibleKeys() const {
    const TokenInfo& token = op_.tokens[task_.queries.begin];
    Range keys = {token.sequence_begin, op_.causal ? task_.queries.end : token.sequence_end};
    if (op_.window > 0) {
      // Columns rise by at least one a row.
      keys.begin = Max(keys.begin, task_.queries.begin - op_.window + 1);
      keys.end = Min(keys.end, task_.queries.end + op_.window - 1);
    }
    return keys;
  }

  // Copies one head of some rows, even FP32 ones: a matrix's rows compete for a few cache sets.
  void Stage(const Matrix& matrix, Range rows, int64_t column) const {
    VisitComputeType(matrix.dtype, [&]<class T>(T) {
      const int64_t size = size_;
      const int64_t stride = matrix.stride;
      const T* from = static_cast<const T*>(matrix.At(rows.begin, column));
      float* to = staging_;
      for (int64_t row = rows.begin; row < rows.end; ++row, from += stride, to += padded_size_) {
        int64_t i = 0;
        for (; i + kLanes <= size; i += kLanes) StoreFloats(LoadFloats(from + i), to + i);
#pragma GCC unroll 1
        for (; i < size; ++i) to[i] = LoadOne(from + i);
      }
    });
  }

  void Prefetch(const Matrix& matrix, Range rows, int64_t column) const {
    const int64_t element = ElementBytes(matrix.dtype);
    const auto* head = static_cast<const std::byte*>(matrix.At(rows.begin, column));
    for (int64_t row = rows.begin; row < rows.end; ++row, head += matrix.stride * element) {
      for (int64_t i = 0; i < size_ * element; i += kCacheLine) __builtin_prefetch(head + i, 0, 2);
    }
  }

  // Calls body(scores, lane, key column - query column) for each vector of scores.
  template <class Body>
  HWY_INLINE void ForEachScore(Range keys, const Body& body) {
    for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
      const auto query_columns = hn::LoadU(kInts, columns_ + lane);
      for (int64_t i = 0; i < keys.size(); ++i) {
        const auto key_column = hn::Set(kInts, op_.tokens[keys.begin + i].column);
        body(scores_ + i * kWidth + lane, lane, hn::Sub(key_column, query_columns));
      }
    }
  }

  // Scales, checks, caps, biases and masks the scores.
  void AdjustScores(Range keys) {
    const bool masked = op_.tokens[keys.begin].column - columns_[kWidth - 1] < least_offset_ ||
                        op_.tokens[keys.end - 1].column - columns_[0] > most_offset_;
    const auto least = hn::Set(kInts, least_offset_);
    const auto most = hn::Set(kInts, most_offset_);
    const auto hidden = [&](auto offsets) {
      return hn::RebindMask(kFloats, hn::Or(hn::Lt(offsets, least), hn::Gt(offsets, most)));
    };
    if (masked) {
      ForEachScore(keys, [&](float* scores, int64_t /*lane*/, auto offsets) {
        StoreFloats(hn::IfThenZeroElse(hidden(offsets), LoadFloats(scores)), scores);
      });
    }
    ScaleAndProbe(keys.size());
    if (op_.soft_cap > 0.0F) {
      const float cap = op_.soft_cap;
      const float inverse_cap = 1.0F / cap;
      float* scores = scores_;
      for (int64_t i = 0; i < keys.size() * kWidth; ++i)
        scores[i] = cap * Tanh(scores[i] * inverse_cap);
    }
    if (op_.relative_bias != nullptr) {
      const int32_t reach = op_.bias_reach;
      const float* bias = op_.relative_bias + int64_t{task_.head} * (2 * reach + 1) + reach;
      ForEachScore(keys, [&](float* scores, int64_t /*lane*/, auto offsets) {
        const auto index = hn::Min(hn::Max(offsets, hn::Set(kInts, -reach)), hn::Set(kInts, reach));
        StoreFloats(hn::Add(LoadFloats(scores), hn::GatherIndex(kFloats, bias, index)), scores);
      });
    }
    if (masked) {
      const Floats minus_infinity = hn::Neg(hn::Inf(kFloats));
      ForEachScore(keys, [&](float* scores, int64_t /*lane*/, auto offsets) {
        StoreFloats(hn::IfThenElse(hidden(offsets), minus_infinity, LoadFloats(scores)), scores);
      });
    }
  }

  void ScaleAndProbe(int64_t keys) {
    const Floats scale = Splat(op_.score_scale);
    Floats probes[kVectors];
    for (int v = 0; v < kVectors; ++v) probes[v] = LoadFloats(probes_ + v * kLanes);
    float* const end = scores_ + keys * kWidth;
    for (float* scores = scores_; scores < end; scores += kWidth) {
      FP8SERVE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats scaled = hn::Mul(LoadFloats(scores + v * kLanes), scale);
        probes[v] = hn::MulAdd(scaled, Zeros(), probes[v]);
        StoreFloats(scaled, scores + v * kLanes);
      }
    }
    for (int v = 0; v < kVectors; ++v) StoreFloats(probes[v], probes_ + v * kLanes);
  }

  // Turns the scores into weights relative to the largest so far.
  void UpdateSoftmax(int64_t keys) {
    float* const begin = scores_;
    float* const end = begin + keys * kWidth;
    Floats maxima[kVectors];
    Floats totals[kVectors];
    for (int v = 0; v < kVectors; ++v) maxima[v] = LoadFloats(maxima_ + v * kLanes);
    for (const float* scores = begin; scores < end; scores += kWidth) {
      FP8SERVE_UNROLL
      for (int v = 0; v < kVectors; ++v)
        maxima[v] = hn::Max(maxima[v], LoadFloats(scores + v * kLanes));
    }
    for (int v = 0; v < kVectors; ++v) {
      const Floats carry = ExpOfNegative(hn::Sub(LoadFloats(maxima_ + v * kLanes), maxima[v]));
      StoreFloats(carry, carries_ + v * kLanes);
      StoreFloats(maxima[v], maxima_ + v * kLanes);
      totals[v] = Zeros();
    }
    for (float* scores = begin; scores < end; scores += kWidth) {
      FP8SERVE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats weights = ExpOfNegative(hn::Sub(LoadFloats(scores + v * kLanes), maxima[v]));
        totals[v] = hn::Add(totals[v], weights);
        StoreFloats(weights, scores + v * kLanes);
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      float* total = totals_ + v * kLanes;
      StoreFloats(hn::MulAdd(LoadFloats(total), LoadFloats(carries_ + v * kLanes), totals[v]),
                  total);
    }
  }

  void StoreResults() {
    const Matrix& output = op_.output;
    for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
      const Floats inverse_total = hn::Div(Splat(1.0F), LoadFloats(totals_ + lane));
      Floats probe = LoadFloats(probes_ + lane);
      Floats largest = Zeros();
      for (int64_t i = 0; i < size_; ++i) {
        const Floats values = hn::Mul(LoadFloats(results_ + i * kWidth + lane), inverse_total);
        probe = hn::MulAdd(values, Zeros(), probe);
        largest = hn::Max(largest, hn::Abs(values));
        StoreFloats(values, results_ + i * kWidth + lane);
      }
      StoreFloats(hn::Add(probe, largest), probes_ + lane);
    }
    Transpose(results_, kWidth, padded_size_, kWidth, staging_, padded_size_);
    const int64_t padding = PaddedColumns(output.columns) - output.columns;
    for (int64_t lane = 0; lane < task_.queries.size(); ++lane) {
      const int64_t row = task_.queries.begin + lane;
      if (!FitsIn(output.dtype, MagnitudeBits(probes_[lane]))) ReportFaults(row);
      Narrow(staging_ + lane * padded_size_, size_, 1.0F, output.dtype,
             output.At(row, task_.head * size_));
      if (task_.head == 0 && padding > 0) {
        std::memset(output.At(row, output.columns), 0, padding * ElementBytes(output.dtype));
      }
    }
  }

  // Every query sees its own key, so a NaN or Inf among its own inputs always leads here.
  void ReportFaults(int64_t row) const {
    const auto faulty = [&](const Matrix& matrix, int64_t column) {
      return FindNonFinite(matrix.dtype, matrix.At(row, column), size_) >= 0;
    };
    if (faulty(op_.query, task_.head * size_) || faulty(op_.key, kv_column_) ||
        faulty(op_.value, kv_column_)) {
      ReportFault(task_.reports[row], op_.faults.input);
    }
    ReportFault(task_.reports[row], op_.faults.result);
  }

  const AttendOp& op_;
  const AttentionTask& task_;
  const int64_t size_;
  const int64_t padded_size_;
  const int64_t kv_column_;
  // A key is visible if its column minus the query's lies between these.
  const int32_t least_offset_;
  const int32_t most_offset_;

  float* const queries_;  // [padded_size_][kWidth]
  float* const results_;  // likewise
  float* const scores_;   // [kAttentionKeyBlock][kWidth]
  float* const staging_;  // rows of padded_size_: queries, keys, values or results

  int32_t columns_[kWidth];
  float maxima_[kWidth];
  float totals_[kWidth];
  float carries_[kWidth];  // what the last block's new maxima did to the earlier weights
  float probes_[kWidth];   // 0, or NaN after a fault; in the end plus the largest result
};

}  // namespace

void Attend(const AttendOp& op, const AttentionTask& task) {
  if (task.queries.size() <= kLanes) {
    QueryTile<1>(op, task).Run();
  } else if (task.queries.size() <= 2 * kLanes) {
    QueryTile<2>(op, task).Run();
  } else {
    QueryTile<kTileVectors>(op, task).Run();
  }
}

}  // namespace fp8serve::cpu::FP8SERVE_SIMD
