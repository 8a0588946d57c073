// Shuffles, votes and tensor cores. Only __syncwarp orders the lanes' accesses to memory.

#include <cstring>

#include "tests/cuda_emulator/device/grid.h"
#include "tests/cuda_emulator/device/intrinsics.h"
#include "tests/cuda_emulator/device/kernel_memory.h"
#include "tests/cuda_emulator/runtime/number_formats.h"

namespace fp8serve::emulator {
namespace {

using Lanes = std::span<void* const, kLanes>;

constexpr uint32_t kWholeWarp = ~0U;
constexpr int kTileSize = 16;

struct Shuffle {
  uint64_t value;
  int source;
  uint64_t result;
};

void FinishShuffle(Lanes lanes) {
  for (void* lane : lanes) {
    if (lane == nullptr) continue;
    auto& shuffle = *static_cast<Shuffle*>(lane);
    const auto* source = static_cast<const Shuffle*>(lanes[shuffle.source]);
    shuffle.result = source == nullptr ? ~uint64_t{0} : source->value;  // poison
  }
}

void FinishBallot(Lanes lanes) {
  uint32_t ballot = 0;
  for (int i = 0; i < kLanes; ++i) {
    if (lanes[i] != nullptr) ballot |= *static_cast<uint32_t*>(lanes[i]) << i;
  }
  for (void* lane : lanes) {
    if (lane != nullptr) *static_cast<uint32_t*>(lane) = ballot;
  }
}

void FinishWarpBarrier(Lanes /*lanes*/) {
  TheRaceDetector().SynchronizeWarp(RunningThread() / kLanes);
}

struct Tile {
  alignas(32) float at[kTileSize][kTileSize];

  // CUDA leaves open which elements a lane holds, so this is an order that no kernel would guess.
  float* OfLane(int lane) { return &at[0][0] + (lane * 13 + 5) % kLanes * kLaneElements; }

  void Transpose() {
    for (int i = 0; i < kTileSize; ++i) {
      for (int j = 0; j < i; ++j) std::swap(at[i][j], at[j][i]);
    }
  }
};

constexpr size_t kLaneBytes = kLaneElements * sizeof(float);

struct TileTransfer {
  float* elements;
  const TileAddress* address;
};

struct TileProduct {
  float* d;
  const float* a;
  const float* b;
  const float* c;
};

template <class T>
const T& BroughtBy(Lanes lanes, int lane) {
  if (lanes[lane] == nullptr) FailKernel({cudaErrorIllegalInstruction, "WMMA in part of a warp"});
  return *static_cast<const T*>(lanes[lane]);
}

// Calls `visit(line, data)` for each checked row, or column, of the tile that all lanes name.
template <class Visitor>
void VisitLines(Lanes lanes, Access access, const Visitor& visit) {
  const TileAddress& tile = *BroughtBy<TileTransfer>(lanes, 0).address;
  for (int lane = 1; lane < kLanes; ++lane) {
    if (*BroughtBy<TileTransfer>(lanes, lane).address != tile) {
      FailKernel({cudaErrorIllegalInstruction, "the lanes of a WMMA access name different tiles"});
    }
  }
  const size_t element_bytes = tile.type == TileType::kFp32 ? 4 : 2;
  const size_t pitch = tile.stride * element_bytes;
  const auto first = reinterpret_cast<uintptr_t>(tile.data);
  if (first % 32 != 0) FailMisaligned(first, 32);
  if (pitch % 16 != 0) FailMisaligned(first + pitch, 16);
  for (int line = 0; line < kTileSize; ++line) {
    auto* data = reinterpret_cast<void*>(first + line * pitch);
    CheckKernelAccess(data, kTileSize * element_bytes, access,
                      SomeLanesOf(RunningThread() / kLanes), nullptr);
    visit(line, data);
  }
}

void FinishLoad(Lanes lanes) {
  const TileAddress& address = *BroughtBy<TileTransfer>(lanes, 0).address;
  const cudaDataType type = address.type == TileType::kFp32   ? CUDA_R_32F
                            : address.type == TileType::kFp16 ? CUDA_R_16F
                                                              : CUDA_R_16BF;
  Tile tile;
  VisitLines(lanes, Access::kRead,
             [&](int line, const void* data) { Widen(type, data, kTileSize, tile.at[line]); });
  if (!address.row_major) tile.Transpose();
  for (int lane = 0; lane < kLanes; ++lane) {
    std::memcpy(BroughtBy<TileTransfer>(lanes, lane).elements, tile.OfLane(lane), kLaneBytes);
  }
}

void FinishStore(Lanes lanes) {
  Tile tile;
  for (int lane = 0; lane < kLanes; ++lane) {
    std::memcpy(tile.OfLane(lane), BroughtBy<TileTransfer>(lanes, lane).elements, kLaneBytes);
  }
  if (!BroughtBy<TileTransfer>(lanes, 0).address->row_major) tile.Transpose();
  VisitLines(lanes, Access::kWrite,
             [&](int line, void* data) { std::memcpy(data, tile.at[line], sizeof(tile.at[0])); });
}

void FinishProduct(Lanes lanes) {
  Tile a;
  Tile b;
  Tile sums;
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& product = BroughtBy<TileProduct>(lanes, lane);
    std::memcpy(a.OfLane(lane), product.a, kLaneBytes);
    std::memcpy(b.OfLane(lane), product.b, kLaneBytes);
    std::memcpy(sums.OfLane(lane), product.c, kLaneBytes);
  }
  for (int k = 0; k < kTileSize; ++k) {
    for (int i = 0; i < kTileSize; ++i) {
      for (int j = 0; j < kTileSize; ++j) sums.at[i][j] += a.at[i][k] * b.at[k][j];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    std::memcpy(BroughtBy<TileProduct>(lanes, lane).d, sums.OfLane(lane), kLaneBytes);
  }
}

}  // namespace

int LaneIndex() { return RunningThread() % kLanes; }

void WarpBarrier(uint32_t mask) { MeetWarp(mask, FinishWarpBarrier, nullptr); }

uint32_t WarpBallot(uint32_t mask, bool vote) {
  uint32_t ballot = vote ? 1 : 0;
  MeetWarp(mask, FinishBallot, &ballot);
  return ballot;
}

uint64_t WarpShuffle(uint32_t mask, uint64_t value, int source) {
  Shuffle shuffle = {value, source, 0};
  MeetWarp(mask, FinishShuffle, &shuffle);
  return shuffle.result;
}

void LoadTile(float* elements, const TileAddress& tile) {
  TileTransfer transfer = {elements, &tile};
  MeetWarp(kWholeWarp, FinishLoad, &transfer);
}

void StoreTile(const float* elements, const TileAddress& tile) {
  TileTransfer transfer = {const_cast<float*>(elements), &tile};
  MeetWarp(kWholeWarp, FinishStore, &transfer);
}

void MultiplyTiles(float* d, const float* a, const float* b, const float* c) {
  TileProduct product = {d, a, b, c};
  MeetWarp(kWholeWarp, FinishProduct, &product);
}

}  // namespace fp8serve::emulator
