#pragma once

// WMMA fragments of 16 x 16 x 16. Which lane holds which element is not documented, but it is the
// same for all fragments of one type. So a factor for each row or column is applied by loading a
// tile of factors as a fragment, and multiplying element by element.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

#include <type_traits>

#include "kernels/float_formats.h"

namespace fp8serve::cuda {

namespace wmma = nvcuda::wmma;

inline constexpr int kFragmentSize = 16;

// Added to the rows of a tile in shared memory, so that neighbouring rows use different banks.
template <class T>
inline constexpr int kBankPadding = 16 / sizeof(T);

template <class T>
using WmmaElement = std::conditional_t<std::is_same_v<T, Fp16>, __half, __nv_bfloat16>;

template <class T>
using LeftFragment = wmma::fragment<wmma::matrix_a, 16, 16, 16, WmmaElement<T>, wmma::row_major>;

template <class T, class Layout>
using RightFragment = wmma::fragment<wmma::matrix_b, 16, 16, 16, WmmaElement<T>, Layout>;

using SumFragment = wmma::fragment<wmma::accumulator, 16, 16, 16, float>;

template <class Fragment, class T>
__device__ __forceinline__ void LoadOperand(Fragment& fragment, const T* tile, unsigned stride) {
  wmma::load_matrix_sync(fragment, reinterpret_cast<const WmmaElement<T>*>(tile), stride);
}

}  // namespace fp8serve::cuda
