#pragma once

// FP32, FP16, BF16, E4M3 and E5M2, by the toolkit's conversions and not by the project's.

#include <library_types.h>

#include <cstddef>

namespace fp8serve::emulator {

// Zero for any other type.
size_t BytesOf(cudaDataType type);

void Widen(cudaDataType type, const void* from, size_t count, float* to);

// Rounds to nearest even. FP8 saturates.
void Narrow(cudaDataType type, float value, void* to);

}  // namespace fp8serve::emulator
