#pragma once

// Vectorised loops over host arrays, for loading and for checking requests. They run on the
// calling thread. Pointers to void may be unaligned.

#include <cstdint>

#include "kernels/dtype.h"

namespace fp8serve {

// to[i] = from[i] * multiplier
void WidenArray(DType dtype, const void* from, int64_t count, float multiplier, float* to);

// to[i] = FromFloat(from[i] * multiplier)
void NarrowArray(const float* from, int64_t count, float multiplier, DType dtype, void* to);

// Of finite values.
float ArrayAmax(const float* values, int64_t count);

// The index of the first NaN or Inf, or -1.
int64_t FindNonFinite(DType dtype, const void* values, int64_t count);

}  // namespace fp8serve
