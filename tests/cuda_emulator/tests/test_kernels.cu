#include <mma.h>

#include "tests/cuda_emulator/tests/test_kernels.h"

extern __shared__ uint4 dynamic_shared[];

namespace fp8serve::emulator::test {
namespace {

constexpr unsigned kAllLanes = ~0U;

__device__ unsigned GridIndex() {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  return ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

template <class Barrier>
__device__ void Exchange(float* data, int partner, int omitted, Barrier barrier) {
  __shared__ float values[64];
  float value = threadIdx.x;
  for (int round = 0; round < 2; ++round) {
    values[threadIdx.x] = value;
    if (omitted != 1) barrier();
    value = values[threadIdx.x ^ partner] + 1.0F;
    if (omitted != 2) barrier();
  }
  data[threadIdx.x] = value;
}

template <class T>
__device__ void Multiply(float* data, int flaw) {
  namespace wmma = nvcuda::wmma;
  alignas(32) __shared__ T tiles[3][256];
  for (unsigned i = threadIdx.x; i < 256; i += 32) {
    tiles[0][i] = T(data[i]);
    tiles[1][i % 16 * 16 + i / 16] = T(data[256 + i]);
  }
  if (flaw != kNoWarpSync) __syncwarp();
  if (flaw == kHalfAWarp && threadIdx.x >= 16) return;
  const T* first = tiles[flaw == kTilePerLane ? threadIdx.x % 2 : 0];
  wmma::fragment<wmma::matrix_a, 16, 16, 16, T, wmma::row_major> a;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, T, wmma::col_major> b;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums;
  wmma::load_matrix_sync(a, first + (flaw == kMisalignedTile ? 8 : 0),
                         flaw == kMisalignedStride ? 20 : 16);
  wmma::load_matrix_sync(b, tiles[1], 16);
  wmma::load_matrix_sync(sums, data, 16, wmma::mem_row_major);
  wmma::mma_sync(sums, a, b, sums);
  wmma::store_matrix_sync(data + 512, sums, 16, wmma::mem_col_major);
}

}  // namespace

cudaError_t Launch(Kernel kernel, const Shape& shape, float* data, int argument) {
  const cudaLaunchConfig_t config = {shape.grid, shape.block, shape.shared_bytes, shape.stream};
  return cudaLaunchKernelEx(&config, kernel, data, argument);
}

__global__ void WriteIndices(float* data, int /*unused*/) { data[GridIndex()] = GridIndex(); }

__global__ void RecordTurns(float* data, int /*unused*/) {
  data[1 + static_cast<int>(atomicAdd(data, 1.0F))] = GridIndex();
}

__global__ void ReadAt(float* data, int index) { data[0] = data[index]; }

__global__ void WriteAt(float* data, int index) { data[index] = 1.0F; }

__global__ void Increment(float* data, int atomically) {
  if (atomically != 0) {
    atomicAdd(data, 1.0F);
  } else {
    *data += 1.0F;
  }
}

__global__ void CopyVectorFrom(float* data, int index) {
  const float4 vector = *reinterpret_cast<const float4*>(data + index);
  data[0] = vector.x, data[1] = vector.y, data[2] = vector.z, data[3] = vector.w;
}

__global__ void CopyVectorTo(float* data, int index) {
  *reinterpret_cast<float4*>(data + index) = make_float4(data[0], data[1], data[2], data[3]);
}

__global__ void ReadFloatAtByte(float* data, int offset) {
  data[0] = *reinterpret_cast<float*>(reinterpret_cast<char*>(data) + offset);
}

__global__ void ReadNewStaticShared(float* data, int /*unused*/) {
  __shared__ float value;
  data[blockIdx.x] = value;
  value = 1.0F;
}

__global__ void ReadDynamicSharedAt(float* data, int index) {
  data[blockIdx.x] = reinterpret_cast<float*>(dynamic_shared)[index];
}

__global__ void FillStaticShared(float* data, int /*unused*/) {
  __shared__ float values[256];
  values[threadIdx.x] = 1.0F;
  __syncthreads();
  if (threadIdx.x == 0) data[blockIdx.x] = values[255];
}

__global__ void WriteNeighbouringHalves(float* data, int /*unused*/) {
  __shared__ uint16_t halves[64];
  halves[threadIdx.x % 32 * 2 + threadIdx.x / 32] = threadIdx.x;
  __syncthreads();
  if (threadIdx.x == 0) data[blockIdx.x] = halves[3];
}

__global__ void ExchangeAcrossWarps(float* data, int omitted) {
  Exchange(data, kOtherWarp, omitted, [] { __syncthreads(); });
}

__global__ void ExchangeWithinWarp(float* data, int omitted) {
  Exchange(data, kOtherLane, omitted, [] { __syncwarp(); });
}

__global__ void ReadThenOverwrite(float* data, int omitted) {
  data[1 + threadIdx.x] = data[0];
  if (omitted == 0) __syncthreads();
  if (threadIdx.x == 0) data[0] = 5.0F;
}

__global__ void WaitAtTwoBarriers(float* /*data*/, int /*unused*/) {
  if (threadIdx.x < 32) __syncthreads();
  if (threadIdx.x >= 32) __syncthreads();
}

__global__ void ShuffleAgainstBarrier(float* data, int /*unused*/) {
  if (threadIdx.x < 16) data[threadIdx.x] = __shfl_xor_sync(kAllLanes, 1.0F, 1);
  __syncthreads();
}

__global__ void ShuffleWithMask(float* data, int mask) {
  data[threadIdx.x] = __shfl_xor_sync(mask, 1.0F, 1);
}

__global__ void VoteAndShuffle(float* data, int survivors) {
  const int thread = threadIdx.x;
  if (thread >= survivors) return;
  float* results = data + thread * 8;
  results[0] = __shfl_xor_sync(kAllLanes, static_cast<float>(thread), 16);
  results[1] = __shfl_sync(kAllLanes, thread, 3);
  results[2] = __shfl_down_sync(kAllLanes, int64_t{thread} << 40, 2) >> 40;
  results[3] = __ballot_sync(thread % 2 == 0 ? 0x55555555U : 0xAAAAAAAAU, thread % 32 < 4);
  results[4] = __any_sync(kAllLanes, thread == 5) + 2 * __all_sync(kAllLanes, thread != 5);
  results[5] = __syncthreads_count(thread % 3 == 0);
  results[6] = __syncthreads_or(thread == 40) + 2 * __syncthreads_or(false);
  results[7] = __syncthreads_and(thread < survivors) + 2 * __syncthreads_and(thread != 40);
}

__global__ void __launch_bounds__(64, 1) BoundTo64Threads(float* data, int /*unused*/) {
  data[threadIdx.x] = 1.0F;
}

__global__ void MultiplyHalves(float* data, int flaw) { Multiply<__half>(data, flaw); }

__global__ void MultiplyBfloats(float* data, int flaw) { Multiply<__nv_bfloat16>(data, flaw); }

}  // namespace fp8serve::emulator::test
