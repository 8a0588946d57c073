// The runtime API's launches, and their limits.

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <utility>

#include "absl/strings/str_format.h"
#include "tests/cuda_emulator/device/grid.h"
#include "tests/cuda_emulator/device/intrinsics.h"
#include "tests/cuda_emulator/runtime/streams.h"

namespace fp8serve::emulator {
namespace {

// What cudaFuncSetAttribute has granted, by device and kernel.
std::map<std::pair<int, const void*>, size_t>& GrantedSharedBytes() {
  static auto* const granted = new std::map<std::pair<int, const void*>, size_t>;
  return *granted;
}

// Reads what __launch_bounds__ left at the start of the kernel.
size_t MostThreadsOf(const void* kernel) {
  constexpr unsigned char kBranchTarget[] = {0xF3, 0x0F, 0x1E, 0xFA};  // endbr64
  constexpr unsigned char kNoOperation = 0x90;
  const auto* code = static_cast<const unsigned char*>(kernel);
  if (std::memcmp(code, kBranchTarget, sizeof(kBranchTarget)) == 0) code += sizeof(kBranchTarget);
  size_t warps = 0;
  while (code[warps] == kNoOperation) ++warps;
  return warps == 0 ? kMostBlockThreads : warps * kLanes;
}

bool FitsWithin(const dim3& size, const dim3& most) {
  return size.x >= 1 && size.y >= 1 && size.z >= 1 && size.x <= most.x && size.y <= most.y &&
         size.z <= most.z;
}

cudaError_t CheckDimensions(const dim3& grid, const dim3& block, const void* kernel) {
  const size_t threads = size_t{block.x} * block.y * block.z;
  if (!FitsWithin(grid, {INT32_MAX, 65535, 65535}) || !FitsWithin(block, {1024, 1024, 64}) ||
      threads > kMostBlockThreads) {
    return Refuse(cudaErrorInvalidConfiguration,
                  absl::StrFormat("no GPU runs a grid of (%d, %d, %d) blocks of (%d, %d, %d)",
                                  grid.x, grid.y, grid.z, block.x, block.y, block.z));
  }
  if (threads <= MostThreadsOf(kernel)) return cudaSuccess;
  return Refuse(cudaErrorInvalidValue, absl::StrFormat("%d threads exceed __launch_bounds__(%d)",
                                                       threads, MostThreadsOf(kernel)));
}

size_t MostDynamicSharedBytes(const void* kernel) {
  const auto granted = GrantedSharedBytes().find({CurrentDevice(), kernel});
  return granted == GrantedSharedBytes().end() ? kDefaultSharedBytes : granted->second;
}

}  // namespace

cudaError_t LaunchKernelCall(const cudaLaunchConfig_t& config, const KernelCall& call) {
  return DeviceCall([&] {
    if (config.numAttrs != 0) {
      return Refuse(cudaErrorNotSupported, "the emulator has no launch attributes");
    }
    const cudaError_t error = CheckDimensions(config.gridDim, config.blockDim, call.kernel);
    if (error != cudaSuccess) return error;
    const size_t most_dynamic = MostDynamicSharedBytes(call.kernel);
    if (config.dynamicSmemBytes > most_dynamic) {
      return Refuse(cudaErrorInvalidValue,
                    absl::StrFormat("%d bytes of dynamic shared memory exceed the kernel's %d",
                                    config.dynamicSmemBytes, most_dynamic));
    }
    const bool granted = GrantedSharedBytes().contains({CurrentDevice(), call.kernel});
    const auto launch = std::make_shared<KernelLaunch>(KernelLaunch{
        call.kernel, call.invoke, std::vector(call.arguments, call.arguments + call.argument_bytes),
        config.gridDim, config.blockDim, config.dynamicSmemBytes,
        granted ? TheMachine().architecture.block_shared_bytes : kDefaultSharedBytes});
    return TheStreams().Launch(config.stream,
                               {[launch](int device) { return RunGrid(*launch, device); }});
  });
}

extern "C" {

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  return DeviceCall([&] {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) {
      return Refuse(cudaErrorNotSupported, "the emulator lacks this attribute of a kernel");
    }
    if (static_cast<size_t>(value) > TheMachine().architecture.block_shared_bytes) {
      return Refuse(cudaErrorInvalidValue,
                    absl::StrFormat("this GPU has no %d bytes of shared memory a block", value));
    }
    GrantedSharedBytes()[{CurrentDevice(), kernel}] = value;
    return cudaSuccess;
  });
}

// Registers and static shared memory are not counted.
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned /*flags*/) {
  return DeviceCall([&] {
    if (threads <= 0) return Refuse(cudaErrorInvalidValue, "the occupancy of an empty block");
    const Architecture& architecture = TheMachine().architecture;
    const bool runs = static_cast<size_t>(threads) <= MostThreadsOf(kernel) &&
                      shared_bytes <= MostDynamicSharedBytes(kernel);
    const size_t by_threads = architecture.multiprocessor_threads / threads;
    const size_t by_memory = architecture.block_shared_bytes / std::max<size_t>(shared_bytes, 1);
    *blocks =
        runs ? std::min<size_t>(std::min(by_threads, by_memory), architecture.multiprocessor_blocks)
             : 0;
    return cudaSuccess;
  });
}

}  // extern "C"
}  // namespace fp8serve::emulator
