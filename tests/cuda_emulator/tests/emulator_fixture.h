#pragma once

#include <cuda_runtime.h>
#include <gmock/gmock.h>

#include <cmath>
#include <string>
#include <vector>

#include "tests/cuda_emulator/control.h"
#include "tests/cuda_emulator/runtime/machine.h"
#include "tests/cuda_emulator/tests/test_kernels.h"

namespace fp8serve::emulator::test {

using Floats = std::vector<float>;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsNan;

inline const Control& TheControl() { return *fp8serve_emulator_control(); }

// Of a status of the runtime or of cuBLASLt.
MATCHER_P2(FailsWith, status, words, "") {
  const std::string message = TheControl().last_message();
  *result_listener << "after the message '" << message << "'";
  return arg == status && message.find(words) != std::string::npos;
}

// Two healthy sm_90 devices. Frees what the test made through it.
class EmulatorTest : public ::testing::Test {
 protected:
  EmulatorTest() {
    TheMachine().architecture.number = 90;
    TheMachine().device_count = 2;
    TheMachine().last_message.clear();
  }

  ~EmulatorTest() override {
    for (cudaStream_t stream : streams_) cudaStreamDestroy(stream);
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
    for (void* pointer : pinned_) cudaFreeHost(pointer);
    for (void* pointer : allocations_) cudaFree(pointer);
    cudaSetDevice(0);
    TheControl().recover();
  }

  float* Allocate(size_t floats) {
    EXPECT_EQ(cudaMalloc(&allocations_.emplace_back(), floats * sizeof(float)), cudaSuccess);
    return static_cast<float*>(allocations_.back());
  }

  float* AllocatePinned(size_t floats) {
    EXPECT_EQ(cudaMallocHost(&pinned_.emplace_back(), floats * sizeof(float)), cudaSuccess);
    return static_cast<float*>(pinned_.back());
  }

  float* UploadBytes(const void* bytes, size_t count) {
    float* device = Allocate((count + 3) / 4);
    EXPECT_EQ(cudaMemcpy(device, bytes, count, cudaMemcpyHostToDevice), cudaSuccess);
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    return device;
  }

  float* Upload(const Floats& values) {
    return UploadBytes(values.data(), values.size() * sizeof(float));
  }

  static Floats Download(const float* device, size_t count) {
    Floats values(count);
    EXPECT_EQ(cudaMemcpy(values.data(), device, count * sizeof(float), cudaMemcpyDeviceToHost),
              cudaSuccess);
    return values;
  }

  cudaStream_t NewStream(unsigned flags = cudaStreamNonBlocking) {
    EXPECT_EQ(cudaStreamCreateWithFlags(&streams_.emplace_back(), flags), cudaSuccess);
    return streams_.back();
  }

  cudaEvent_t NewEvent(unsigned flags = 0) {
    EXPECT_EQ(cudaEventCreateWithFlags(&events_.emplace_back(), flags), cudaSuccess);
    return events_.back();
  }

  // Launches and waits, and leaves the device healthy.
  static cudaError_t RunKernel(Kernel kernel, const Shape& shape, float* data, int argument = 0) {
    cudaError_t error = Launch(kernel, shape, data, argument);
    if (error == cudaSuccess) error = cudaDeviceSynchronize();
    TheControl().recover();
    return error;
  }

 private:
  std::vector<void*> allocations_;
  std::vector<void*> pinned_;
  std::vector<cudaStream_t> streams_;
  std::vector<cudaEvent_t> events_;
};

}  // namespace fp8serve::emulator::test
