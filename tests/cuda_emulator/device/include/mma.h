#pragma once

// Stands in for the toolkit's header: WMMA of 16 x 16 x 16, from FP16 or BF16 to FP32.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "tests/cuda_emulator/device/intrinsics.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int kM, int kN, int kK, class T, class Layout = void>
struct fragment {
  static_assert(kM == 16 && kN == 16 && kK == 16, "the emulator has no other shape");
  static_assert(std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>);
  float widened[fp8serve::emulator::kLaneElements];
};

template <>
struct fragment<accumulator, 16, 16, 16, float> {
  static constexpr int num_elements = fp8serve::emulator::kLaneElements;
  float x[num_elements];
};

using EmulatedSums = fragment<accumulator, 16, 16, 16, float>;

inline void fill_fragment(EmulatedSums& sums, float value) {
  for (float& sum : sums.x) sum = value;
}

template <class Use, class T, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout>& operand, const T* tile,
                      unsigned stride) {
  using fp8serve::emulator::TileType;
  constexpr TileType kType = std::is_same_v<T, __half> ? TileType::kFp16 : TileType::kBf16;
  fp8serve::emulator::LoadTile(operand.widened,
                               {tile, stride, kType, std::is_same_v<Layout, row_major>});
}

inline void load_matrix_sync(EmulatedSums& sums, const float* tile, unsigned stride,
                             layout_t layout) {
  fp8serve::emulator::LoadTile(
      sums.x, {tile, stride, fp8serve::emulator::TileType::kFp32, layout == mem_row_major});
}

inline void store_matrix_sync(float* tile, const EmulatedSums& sums, unsigned stride,
                              layout_t layout) {
  fp8serve::emulator::StoreTile(
      sums.x, {tile, stride, fp8serve::emulator::TileType::kFp32, layout == mem_row_major});
}

template <class T, class LayoutA, class LayoutB>
void mma_sync(EmulatedSums& d, const fragment<matrix_a, 16, 16, 16, T, LayoutA>& a,
              const fragment<matrix_b, 16, 16, 16, T, LayoutB>& b, const EmulatedSums& c) {
  fp8serve::emulator::MultiplyTiles(d.x, a.widened, b.widened, c.x);
}

}  // namespace nvcuda::wmma
