#include "kernels/cpu/simd/kernels.h"

namespace fp8serve::cpu::FP8SERVE_SIMD {

static_assert(kPanelWidth <= kMaxPanelWidth && kMaxTaskRows % kTileRows == 0);

extern constinit const Kernels kKernels = {
    .widen = Widen,
    .narrow = Narrow,
    .largest_magnitude = LargestMagnitude,
    .find_non_finite = FindNonFinite,
    .normalize = NormalizeRows,
    .activate = ActivateRows,
    .map = MapRows,
    .embed = EmbedRows,
    .rotate = RotateRows,
    .pool = PoolRows,
    .attend = Attend,
    .panel_width = kPanelWidth,
    .pack_block = PackBlock,
    .float_gemm = {.tile_rows = kTileRows, .prepare = PrepareFloats, .multiply = MultiplyFloats},
};

}  // namespace fp8serve::cpu::FP8SERVE_SIMD
