#pragma once

#include "kernels/cpu/simd/vectors.h"

namespace fp8serve::cpu::FP8SERVE_SIMD {

// to[column][row] = from[row][column], moving bits unchanged. Both counts are multiples of kLanes.
inline void Transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                      float* to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Floats square[kLanes];
      FP8SERVE_UNROLL
      for (int64_t i = 0; i < kLanes; ++i) {
        square[i] = LoadFloats(from + (row + i) * from_stride + column);
      }
      TransposeSquare(square);
      FP8SERVE_UNROLL
      for (int64_t i = 0; i < kLanes; ++i) {
        StoreFloats(square[i], to + (column + i) * to_stride + row);
      }
    }
  }
}

}  // namespace fp8serve::cpu::FP8SERVE_SIMD
