// What takes a process of its own: the environment, which is read once, and crashes.

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "tests/cuda_emulator/tests/emulator_fixture.h"

namespace fp8serve::emulator::test {
namespace {

class ProcessTest : public ::testing::Test {
 protected:
  ProcessTest() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  // Prints the device, and how an allocation and some work end.
  static void Probe() {
    int count = 0;
    cudaDeviceProp properties = {};
    if (cudaGetDeviceCount(&count) == cudaSuccess) cudaGetDeviceProperties(&properties, count - 1);
    void* data = nullptr;
    cudaError_t error = cudaMalloc(&data, 1000);
    if (error == cudaSuccess) error = cudaMemset(data, 0, 1000);
    if (error == cudaSuccess) error = cudaDeviceSynchronize();
    std::fprintf(stderr, "%d of sm_%d%d: %s;", count, properties.major, properties.minor,
                 cudaGetErrorName(error));
  }

  [[noreturn]] static void ProbeWith(const char* name, const char* value) {
    setenv(name, value, 1);
    Probe();
    std::_Exit(0);
  }

  static void ReadOnTheHost() {
    float* data = nullptr;
    cudaMalloc(&data, 4);
    Launch(WriteAt, {}, data);
    std::fprintf(stderr, "%s, then the host reads", cudaGetErrorName(cudaDeviceSynchronize()));
    std::_Exit(static_cast<int>(*data) - 1);
  }

  const ::testing::ExitedWithCode exits_{0};
};

TEST_F(ProcessTest, TheEnvironmentChoosesTheMachine) {
  EXPECT_EXIT(ProbeWith("FP8SERVE_EMULATOR_ARCH", "120"), exits_, "1 of sm_120: cudaSuccess");
  EXPECT_EXIT(ProbeWith("FP8SERVE_EMULATOR_DEVICES", "2"), exits_, "2 of sm_90: cudaSuccess");
  EXPECT_EXIT(ProbeWith("FP8SERVE_EMULATOR_DEVICES", "0"), exits_, "cudaErrorNoDevice");
  EXPECT_EXIT(ProbeWith("FP8SERVE_EMULATOR_MEMORY_BYTES", "999"), exits_, "MemoryAllocation");
  EXPECT_EXIT(ProbeWith("FP8SERVE_EMULATOR_FAULT", "fatal"), exits_, "ECCUncorrectable");
}

TEST_F(ProcessTest, AMistypedSettingStopsTheProcess) {
  EXPECT_DEATH(ProbeWith("FP8SERVE_EMULATOR_ARCH", "75"), "not 80, 89, 90, 100 or 120");
  EXPECT_DEATH(ProbeWith("FP8SERVE_EMULATOR_SEED", "x"), "not a number");
  EXPECT_DEATH(ProbeWith("FP8SERVE_EMULATOR_FAULT", "fatl"), "none of");
}

TEST_F(ProcessTest, AFilePlantsFaultsInARunningProcess) {
  const auto probe_with_each_fault = [] {
    const std::string path = "/proc/self/fd/" + std::to_string(memfd_create("fault", 0));
    setenv("FP8SERVE_EMULATOR_FAULT_FILE", path.c_str(), 1);
    for (const char* fault : {"out_of_memory\n", "", "fatal", ""}) {
      std::ofstream(path) << fault;
      Probe();
    }
    std::_Exit(0);
  };
  EXPECT_EXIT(probe_with_each_fault(), exits_,
              "MemoryAllocation;.*cudaSuccess;.*ECCUncorrectable;.*ECCUncorrectable;");
}

TEST_F(ProcessTest, TheHostCannotReadDeviceMemory) {
  EXPECT_DEATH(ReadOnTheHost(), "cudaSuccess, then the host reads");
  const auto without_protection_keys = [] {
    while (pkey_alloc(0, 0) >= 0) continue;
    ReadOnTheHost();
  };
  EXPECT_DEATH(without_protection_keys(), "cudaSuccess, then the host reads");
}

}  // namespace
}  // namespace fp8serve::emulator::test
