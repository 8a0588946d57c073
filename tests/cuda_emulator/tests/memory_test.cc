#include <algorithm>
#include <cstdint>
#include <thread>

#include "tests/cuda_emulator/tests/emulator_fixture.h"

namespace fp8serve::emulator::test {
namespace {

using MemoryTest = EmulatorTest;

TEST_F(MemoryTest, NewMemoryIsPoisonedAndNoBetterAlignedThanPromised) {
  constexpr size_t kCount = 600'000;
  const float* device = Allocate(kCount);
  const float* pinned = AllocatePinned(kCount);
  const auto is_nan = [](float value) { return std::isnan(value); };
  EXPECT_TRUE(std::ranges::all_of(Download(device, kCount), is_nan));
  EXPECT_TRUE(std::all_of(pinned, pinned + kCount, is_nan));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(device) % 512, 256);
}

TEST_F(MemoryTest, KernelsStayWithinAnAllocationToTheByte) {
  const auto out_of_bounds = FailsWith(cudaErrorIllegalAddress, "out of bounds");
  for (const int count : {1, 5, 960, 2000}) {
    float* data = Allocate(count);
    Allocate(100'000);
    for (const Kernel kernel : {ReadAt, WriteAt}) {
      EXPECT_EQ(RunKernel(kernel, {}, data, count - 1), cudaSuccess);
      for (const int index : {-1, count, count + 30'000}) {
        EXPECT_THAT(RunKernel(kernel, {}, data, index), out_of_bounds);
      }
    }
  }
  EXPECT_THAT(RunKernel(CopyVectorFrom, {}, Allocate(7), 4), out_of_bounds);
}

TEST_F(MemoryTest, KernelsReachOnlyTheirDeviceAndPinnedMemory) {
  const auto out_of_bounds = FailsWith(cudaErrorIllegalAddress, "out of bounds");
  float on_host = 0;
  EXPECT_THAT(RunKernel(WriteAt, {}, &on_host), out_of_bounds);
  EXPECT_THAT(RunKernel(WriteAt, {}, nullptr), out_of_bounds);

  float* freed = nullptr;
  ASSERT_EQ(cudaMalloc(&freed, 4), cudaSuccess);
  ASSERT_EQ(cudaFree(freed), cudaSuccess);
  float* of_first_device = Allocate(1);
  EXPECT_THAT(RunKernel(WriteAt, {}, freed), out_of_bounds);
  EXPECT_THAT(cudaFree(freed), FailsWith(cudaErrorInvalidValue, "not allocated"));

  float* pinned = AllocatePinned(1);
  ASSERT_EQ(cudaSetDevice(1), cudaSuccess);
  EXPECT_THAT(RunKernel(WriteAt, {}, of_first_device),
              FailsWith(cudaErrorIllegalAddress, "another device"));
  EXPECT_EQ(RunKernel(WriteAt, {}, pinned), cudaSuccess);
  EXPECT_EQ(*pinned, 1.0F);
}

TEST_F(MemoryTest, AnyThreadCanRunKernels) {
  float* data = Allocate(64);
  ASSERT_EQ(RunKernel(ExchangeAcrossWarps, {1, 64}, data), cudaSuccess);
  std::thread([&] {
    EXPECT_EQ(RunKernel(ExchangeAcrossWarps, {1, 64}, data), cudaSuccess);
    EXPECT_THAT(RunKernel(ExchangeAcrossWarps, {1, 64}, data, 1),
                FailsWith(cudaErrorLaunchFailure, "shared memory"));
  }).join();
}

TEST_F(MemoryTest, CopiesAreChecked) {
  float* device = Upload({1, 2, 3, 4, 5, 6});
  float host[8] = {};
  ASSERT_EQ(cudaMemcpy2D(host, 16, device, 12, 8, 2, cudaMemcpyDeviceToHost), cudaSuccess);
  EXPECT_THAT(host, ElementsAre(1, 2, 0, 0, 4, 5, 0, 0));

  const auto too_long = FailsWith(cudaErrorInvalidValue, "not in one allocation");
  EXPECT_THAT(cudaMemcpy(host, device, 25, cudaMemcpyDeviceToHost), too_long);
  EXPECT_THAT(cudaMemcpy(AllocatePinned(2), device, 12, cudaMemcpyDeviceToHost), too_long);
  EXPECT_THAT(cudaMemcpy2D(host, 16, device, 20, 8, 2, cudaMemcpyDeviceToHost), too_long);
  EXPECT_THAT(cudaMemset(device + 1, 0, 24), too_long);
  EXPECT_THAT(cudaMemcpy2D(host, 4, device, 12, 8, 2, cudaMemcpyDeviceToHost),
              FailsWith(cudaErrorInvalidPitchValue, "pitch"));
  EXPECT_THAT(cudaMemcpy(host, device, 4, cudaMemcpyHostToDevice),
              FailsWith(cudaErrorInvalidValue, "direction"));
  EXPECT_THAT(cudaMemset(host, 0, 4), FailsWith(cudaErrorInvalidValue, "pageable"));
}

TEST_F(MemoryTest, AFullDeviceFailsOnlyThatAllocation) {
  TheControl().set_memory_bytes(1000);
  Allocate(200);
  void* pointer = nullptr;
  EXPECT_EQ(cudaMalloc(&pointer, 201), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaMalloc(&pointer, SIZE_MAX), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  size_t free = 0;
  size_t total = 0;
  ASSERT_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
  EXPECT_EQ(free, 200);
  EXPECT_EQ(total, 1000);
  Allocate(50);
  ASSERT_EQ(cudaSetDevice(1), cudaSuccess);
  Allocate(250);
}

TEST_F(MemoryTest, AddressesWrapAroundWithoutMeetingLiveAllocations) {
  constexpr size_t kBytes = size_t{7} << 30;
  const float* kept = Upload({42});
  for (int i = 0; i < 12; ++i) {
    char* large = nullptr;
    ASSERT_EQ(cudaMalloc(&large, kBytes), cudaSuccess);
    const auto* address = reinterpret_cast<const char*>(kept);
    EXPECT_TRUE(address < large || address >= large + kBytes);
    ASSERT_EQ(cudaFree(large), cudaSuccess);
  }
  EXPECT_THAT(Download(kept, 1), ElementsAre(42));
}

}  // namespace
}  // namespace fp8serve::emulator::test
