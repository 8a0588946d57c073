// Puts a weight's rows into the panel layout of PackedWeight.

#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/transpose.h"

namespace fp8serve::cpu::FP8SERVE_SIMD {

void PackBlock(DType dtype, const std::byte* rows, int64_t depth, std::byte* block) {
  constexpr int64_t kPitch = kPackPitch / sizeof(float);
  const auto* words = reinterpret_cast<const float*>(rows);
  if (dtype == DType::kFp32) {
    Transpose(words, kPitch, kPanelWidth, depth, reinterpret_cast<float*>(block), kPanelWidth);
    return;
  }
  // The others are transposed in units of two bytes: as 32-bit words, which are then split.
  const int64_t word_count = depth * ElementBytes(dtype) / 4;
  auto* units = reinterpret_cast<uint16_t*>(block);
  float lines[16 * kPanelWidth];
  for (int64_t first = 0; first < word_count; first += 16) {
    Transpose(words + first, kPitch, kPanelWidth, 16, lines, kPanelWidth);
    for (int64_t line = 0; line < Min<int64_t>(16, word_count - first); ++line) {
      for (int64_t lane = 0; lane < kPanelWidth; ++lane) {
        const auto word = BitCast<uint32_t>(lines[line * kPanelWidth + lane]);
        units[lane] = static_cast<uint16_t>(word);
        units[kPanelWidth + lane] = static_cast<uint16_t>(word >> 16);
      }
      units += 2 * kPanelWidth;
    }
  }
}

}  // namespace fp8serve::cpu::FP8SERVE_SIMD
