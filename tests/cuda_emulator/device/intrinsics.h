#pragma once

// What kernels call in the emulator. They see it through cuda_language.h and mma.h.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace fp8serve::emulator {

// A kernel with its arguments.
struct KernelCall {
  const void* kernel;
  void (*invoke)(const void* kernel, const void* arguments);
  size_t argument_bytes;
  alignas(16) std::byte arguments[4096];
};

cudaError_t LaunchKernelCall(const cudaLaunchConfig_t& config, const KernelCall& call);

struct BarrierVotes {
  int yes;
  int voters;
};

// `line` tells barriers apart.
BarrierVotes BlockBarrier(bool vote, int line);
void WarpBarrier(uint32_t mask);
uint32_t WarpBallot(uint32_t mask, bool vote);
// The value of lane `source`.
uint64_t WarpShuffle(uint32_t mask, uint64_t value, int source);
int LaneIndex();

void CheckAtomic(const void* pointer, size_t bytes);
[[noreturn]] void FailMisaligned(uintptr_t address, size_t alignment);

enum class TileType { kFp16, kBf16, kFp32 };

// A tile of 16 x 16 in memory.
struct TileAddress {
  const void* data;
  unsigned stride;  // in elements
  TileType type;
  bool row_major;

  bool operator==(const TileAddress&) const = default;
};

// A lane holds this many elements of a tile, widened to FP32.
inline constexpr int kLaneElements = 8;

void LoadTile(float* elements, const TileAddress& tile);
void StoreTile(const float* elements, const TileAddress& tile);
void MultiplyTiles(float* d, const float* a, const float* b, const float* c);

}  // namespace fp8serve::emulator
