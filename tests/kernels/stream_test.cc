#include "tests/kernels/kernel_test.h"
#include "tests/support/status_matchers.h"

namespace fp8serve::kernel_test {
namespace {

using StreamTest = DeviceTest;
FP8SERVE_ON_ALL_DEVICES(StreamTest);

TEST_P(StreamTest, BuffersAreAlignedAndTheDeviceDescribesItself) {
  for (const int64_t bytes : {1, 100, 5 << 20}) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(ValueOf(device()->Allocate(bytes))->data()) % 256, 0U);
  }
  EXPECT_EQ(device()->info().name, device()->info().accelerator ? "cuda:0" : "cpu");
  EXPECT_NE(device()->info().description, "");
  const DeviceMemory memory = ValueOf(device()->Memory());
  EXPECT_LT(memory.used_bytes, memory.total_bytes);
}

TEST_P(StreamTest, RunningOutOfMemoryLeavesTheDeviceUsable) {
  EXPECT_TRUE(
      FailsWith(device()->Allocate(int64_t{1} << 50), absl::StatusCode::kResourceExhausted));
  EXPECT_OK(device()->Health());
  EXPECT_TRUE(LinearRun(device(), {}).IsRight());
}

TEST_P(StreamTest, CopiesPitchedPiecesInOrder) {
  Rig rig(device(), 1);
  Stream& stream = rig.stream();
  char* memory = rig.Put(std::vector<char>(12, '.'));
  std::string host = "-abc-def-ghi";
  ASSERT_OK(stream.Upload(memory + 1, &host[1],
                          {.bytes = 2, .count = 3, .device_pitch = 3, .host_pitch = 4}));
  host.assign(host.size(), '_');  // the upload has let go of it
  ASSERT_OK(stream.Download(&host[1], memory + 2,
                            {.bytes = 3, .count = 2, .device_pitch = 3, .host_pitch = 5}));
  ASSERT_OK(stream.Zero(memory + 5, 3));
  ASSERT_OK(stream.Synchronize());
  EXPECT_EQ(host, "_b.d__e.g___");
  EXPECT_EQ(rig.ReadBytes(memory, 12), std::string(".ab.d\0\0\0h...", 12));
}

TEST_P(StreamTest, CopiesMoreThanAStagingBufferHolds) {
  std::string bytes;
  for (int i = 0; bytes.size() < (9 << 20); ++i)
    bytes += std::string(1021, static_cast<char>(i % 251));
  Rig rig(device(), 1);
  void* memory = rig.Allocate(bytes.size());
  rig.WriteBytes(memory, bytes.data(), bytes.size());
  EXPECT_TRUE(rig.ReadBytes(memory, bytes.size()) == bytes);
}

}  // namespace
}  // namespace fp8serve::kernel_test
