#pragma once

// The two products of attention for one warp's 16 queries, on tensor cores or in plain FP32.
//
// Two lanes share a query: lane and lane + 16. Of a tile's scores, and of every 16 columns of the
// result, the lower lane has the first half. Tiles hold heads of up to kHeadSize elements, with
// zeros from the real head size to the next multiple of 16.

#include "kernels/cuda/chunk.cuh"
#include "kernels/cuda/fragments.cuh"

namespace fp8serve::cuda {

inline constexpr int kWarpQueries = kFragmentSize;
inline constexpr int kLaneColumns = kFragmentSize / 2;

__device__ __forceinline__ int QueryOfLane() { return threadIdx.x % kWarpQueries; }
__device__ __forceinline__ int HalfOfLane() { return threadIdx.x % kWarpSize / kWarpQueries; }

// The inverse of StoreVectors, for FP32.
__device__ __forceinline__ void LoadFloats(const float* from, int count, float* values) {
#pragma unroll
  for (int i = 0; i < count; i += 4) {
    const float4 vector = *reinterpret_cast<const float4*>(from + i);
    values[i] = vector.x;
    values[i + 1] = vector.y;
    values[i + 2] = vector.z;
    values[i + 3] = vector.w;
  }
}

template <class T, int kMostHeadSize>
class TensorCoreProducts {
 public:
  using Element = T;
  static constexpr DType kDType = std::is_same_v<T, Fp16> ? DType::kFp16 : DType::kBf16;
  static constexpr int kHeadSize = kMostHeadSize;
  static constexpr int kStride = kHeadSize + kBankPadding<T>;
  static constexpr int kWarps = 4;
  static constexpr int kKeys = 32;
  static constexpr int kLaneKeys = kKeys / 2;

  // A warp's own shared memory, through which fragments become rows and back.
  struct Exchange {
    float floats[kWarpQueries][kKeys + kBankPadding<float>];
    T probabilities[kWarpQueries][kKeys + kBankPadding<T>];
  };

  __device__ __forceinline__ TensorCoreProducts(Exchange& exchange, int head_size)
      : exchange_(exchange), head_size_(head_size) {
#pragma unroll
    for (SumFragment& sums : result_) wmma::fill_fragment(sums, 0.0F);
  }

  __device__ __forceinline__ void Score(const T* queries, const T* keys, float* scores) {
    SumFragment sums[kKeyFragments];
#pragma unroll
    for (SumFragment& fragment : sums) wmma::fill_fragment(fragment, 0.0F);
#pragma unroll 2
    for (int column = 0; column < head_size_; column += kFragmentSize) {
      LeftFragment<T> query;
      LoadOperand(query, queries + column, kStride);
#pragma unroll
      for (int i = 0; i < kKeyFragments; ++i) {
        RightFragment<T, wmma::col_major> key;
        LoadOperand(key, keys + i * kFragmentSize * kStride + column, kStride);
        wmma::mma_sync(sums[i], query, key, sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kKeyFragments; ++i) {
      wmma::store_matrix_sync(&exchange_.floats[0][i * kFragmentSize], sums[i], kFloatStride,
                              wmma::mem_row_major);
    }
    __syncwarp();
    LoadFloats(LaneFloats(kLaneKeys), kLaneKeys, scores);
    __syncwarp();
  }

  // result = result * decay + probabilities . values
  __device__ __forceinline__ void Accumulate(float decay, const float* probabilities,
                                             const T* values) {
    StoreVectors(probabilities, kLaneKeys,
                 &exchange_.probabilities[QueryOfLane()][HalfOfLane() * kLaneKeys]);
    // After the first tiles a row's maximum seldom rises.
    if (__any_sync(kAllLanes, decay != 1.0F)) Decay(decay);
    __syncwarp();
    LeftFragment<T> weights[kKeyFragments];
#pragma unroll
    for (int i = 0; i < kKeyFragments; ++i) {
      LoadOperand(weights[i], &exchange_.probabilities[0][i * kFragmentSize],
                  kKeys + kBankPadding<T>);
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part * kFragmentSize >= head_size_) continue;
#pragma unroll
      for (int i = 0; i < kKeyFragments; ++i) {
        RightFragment<T, wmma::row_major> value;
        LoadOperand(value, values + (i * kStride + part) * kFragmentSize, kStride);
        wmma::mma_sync(result_[part], weights[i], value, result_[part]);
      }
    }
    __syncwarp();
  }

  // This lane's kLaneColumns of the columns from 16 * part.
  __device__ __forceinline__ void Result(int part, float* columns) {
    wmma::store_matrix_sync(exchange_.floats[0], result_[part], kFloatStride, wmma::mem_row_major);
    __syncwarp();
    LoadFloats(LaneFloats(kLaneColumns), kLaneColumns, columns);
    __syncwarp();
  }

 private:
  static constexpr int kKeyFragments = kKeys / kFragmentSize;
  static constexpr int kParts = kHeadSize / kFragmentSize;
  static constexpr int kFloatStride = kKeys + kBankPadding<float>;

  __device__ __forceinline__ float* LaneFloats(int count) const {
    return &exchange_.floats[QueryOfLane()][HalfOfLane() * count];
  }

  __device__ __forceinline__ void Decay(float decay) {
    float repeated[kLaneColumns];
#pragma unroll
    for (float& value : repeated) value = decay;
    StoreVectors(repeated, kLaneColumns, LaneFloats(kLaneColumns));
    __syncwarp();
    SumFragment by_row;
    wmma::load_matrix_sync(by_row, exchange_.floats[0], kFloatStride, wmma::mem_row_major);
#pragma unroll
    for (SumFragment& sums : result_) {
#pragma unroll
      for (int e = 0; e < SumFragment::num_elements; ++e) sums.x[e] *= by_row.x[e];
    }
  }

  Exchange& exchange_;
  int head_size_;
  SumFragment result_[kParts];
};

template <int kMostHeadSize>
class Fp32Products {
 public:
  using Element = float;
  static constexpr DType kDType = DType::kFp32;
  static constexpr int kHeadSize = kMostHeadSize;
  static constexpr int kStride = kHeadSize + kBankPadding<float>;
  static constexpr int kWarps = kHeadSize > 128 ? 2 : 4;  // what shared memory has room for
  static constexpr int kKeys = 16;
  static constexpr int kLaneKeys = kKeys / 2;

  struct Exchange {
    float probabilities[kWarpQueries][kKeys + kBankPadding<float>];
  };

  __device__ __forceinline__ Fp32Products(Exchange& exchange, int head_size)
      : exchange_(exchange), head_size_(head_size) {}

  __device__ __forceinline__ void Score(const float* queries, const float* keys,
                                        float* scores) const {
#pragma unroll
    for (int key = 0; key < kLaneKeys; ++key) scores[key] = 0.0F;
#pragma unroll 1
    for (int column = 0; column < head_size_; column += 4) {
      float query[4];
      LoadFloats(queries + QueryOfLane() * kStride + column, 4, query);
#pragma unroll
      for (int key = 0; key < kLaneKeys; ++key) {
        float elements[4];
        LoadFloats(keys + (HalfOfLane() * kLaneKeys + key) * kStride + column, 4, elements);
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[key] = fmaf(query[i], elements[i], scores[key]);
      }
    }
  }

  __device__ __forceinline__ void Accumulate(float decay, const float* probabilities,
                                             const float* values) {
    float* of_query = exchange_.probabilities[QueryOfLane()];
    StoreVectors(probabilities, kLaneKeys, of_query + HalfOfLane() * kLaneKeys);
    __syncwarp();
#pragma unroll
    for (auto& part : result_) {
#pragma unroll
      for (float& sum : part) sum *= decay;
    }
#pragma unroll 1
    for (int key = 0; key < kKeys; ++key) {
      const float probability = of_query[key];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (part * kFragmentSize >= head_size_) continue;
        float elements[kLaneColumns];
        LoadFloats(values + key * kStride + part * kFragmentSize + HalfOfLane() * kLaneColumns,
                   kLaneColumns, elements);
#pragma unroll
        for (int i = 0; i < kLaneColumns; ++i) {
          result_[part][i] = fmaf(probability, elements[i], result_[part][i]);
        }
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void Result(int part, float* columns) const {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) columns[i] = result_[part][i];
  }

 private:
  static constexpr int kParts = kHeadSize / kFragmentSize;

  Exchange& exchange_;
  int head_size_;
  float result_[kParts][kLaneColumns] = {};
};

}  // namespace fp8serve::cuda
