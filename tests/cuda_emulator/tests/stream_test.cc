#include <functional>
#include <thread>

#include "tests/cuda_emulator/tests/emulator_fixture.h"

namespace fp8serve::emulator::test {
namespace {

class StreamTest : public EmulatorTest {
 protected:
  cudaError_t AddOne(cudaStream_t stream) { return Launch(Increment, {1, 1, 0, stream}, counter_); }

  cudaError_t Fetch(cudaStream_t stream) {
    return cudaMemcpyAsync(pinned_counter_, counter_, 4, cudaMemcpyDeviceToHost, stream);
  }

  // What ending a capture of `first_` returns after `calls`.
  cudaError_t CaptureOf(const std::function<void()>& calls,
                        cudaStreamCaptureMode mode = cudaStreamCaptureModeThreadLocal) {
    EXPECT_EQ(cudaStreamBeginCapture(first_, mode), cudaSuccess);
    calls();
    if (graph_ != nullptr) cudaGraphDestroy(graph_);
    return cudaStreamEndCapture(first_, &graph_);
  }

  void Link(cudaStream_t from, cudaStream_t to) {
    EXPECT_EQ(cudaEventRecord(event_, from), cudaSuccess);
    EXPECT_EQ(cudaStreamWaitEvent(to, event_), cudaSuccess);
  }

  float* counter_ = Upload({0});
  float* pinned_counter_ = AllocatePinned(1);
  cudaStream_t first_ = NewStream();
  cudaStream_t second_ = NewStream();
  cudaEvent_t event_ = NewEvent();
  cudaGraph_t graph_ = nullptr;
};

TEST_F(StreamTest, WorkWaitsForASynchronisationOfItsOwnStream) {
  ASSERT_EQ(AddOne(first_), cudaSuccess);
  ASSERT_EQ(Fetch(first_), cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(second_), cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
  EXPECT_THAT(*pinned_counter_, IsNan());
  ASSERT_EQ(cudaStreamSynchronize(first_), cudaSuccess);
  EXPECT_EQ(*pinned_counter_, 1);
}

TEST_F(StreamTest, AnEventCoversOnlyEarlierWork) {
  Fetch(first_);
  cudaEventRecord(event_, first_);
  AddOne(first_);
  Fetch(first_);
  EXPECT_EQ(cudaEventQuery(event_), cudaErrorNotReady);
  EXPECT_EQ(cudaEventQuery(event_), cudaSuccess);
  EXPECT_EQ(*pinned_counter_, 0);
  EXPECT_EQ(cudaStreamQuery(first_), cudaErrorNotReady);
  EXPECT_EQ(cudaStreamQuery(first_), cudaSuccess);
  EXPECT_EQ(*pinned_counter_, 1);
}

TEST_F(StreamTest, PinnedSourcesAreReadLateAndPageableOnesAtOnce) {
  float pageable = 0;
  for (float* source : {pinned_counter_, &pageable}) {
    *source = 1;
    cudaMemcpyAsync(counter_, source, 4, cudaMemcpyHostToDevice, first_);
    *source = 2;
    ASSERT_EQ(cudaStreamSynchronize(first_), cudaSuccess);
    EXPECT_THAT(Download(counter_, 1), ElementsAre(source == &pageable ? 1 : 2));
  }
}

TEST_F(StreamTest, AMissingDependencyFailsWhicheverStreamRunsFirst) {
  for (const bool writer_first : {true, false}) {
    AddOne(first_);
    Fetch(second_);
    EXPECT_EQ(cudaStreamSynchronize(writer_first ? first_ : second_), cudaSuccess);
    EXPECT_THAT(cudaDeviceSynchronize(), FailsWith(cudaErrorLaunchFailure, "another stream"));
    TheControl().recover();
  }
}

TEST_F(StreamTest, EventsAndTheHostOrderStreams) {
  AddOne(first_);
  Link(first_, second_);
  AddOne(second_);
  ASSERT_EQ(cudaStreamSynchronize(second_), cudaSuccess);
  Fetch(first_);
  ASSERT_EQ(cudaStreamSynchronize(first_), cudaSuccess);
  EXPECT_EQ(*pinned_counter_, 2);
}

TEST_F(StreamTest, TheLegacyStreamOrdersOnlyBlockingStreams) {
  const float five = 5;
  cudaStream_t blocking = NewStream(0);
  cudaMemcpy(counter_, &five, 4, cudaMemcpyHostToDevice);
  AddOne(blocking);
  EXPECT_THAT(Download(counter_, 1), ElementsAre(6));
  cudaMemcpy(counter_, &five, 4, cudaMemcpyHostToDevice);
  AddOne(first_);
  EXPECT_THAT(cudaDeviceSynchronize(), FailsWith(cudaErrorLaunchFailure, "another stream"));
}

TEST_F(StreamTest, ADestroyedStreamFinishesItsWork) {
  cudaStream_t stream = nullptr;
  ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  Fetch(stream);
  ASSERT_EQ(cudaStreamDestroy(stream), cudaSuccess);
  EXPECT_THAT(Fetch(stream), FailsWith(cudaErrorInvalidResourceHandle, "does not exist"));
  ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  EXPECT_EQ(*pinned_counter_, 0);
}

TEST_F(StreamTest, StreamsAndEventsBelongToADevice) {
  ASSERT_EQ(cudaSetDevice(1), cudaSuccess);
  const auto refused = FailsWith(cudaErrorInvalidResourceHandle, "another device");
  EXPECT_THAT(AddOne(first_), refused);
  EXPECT_THAT(cudaEventRecord(event_, NewStream()), refused);
  EXPECT_EQ(cudaSetDevice(2), cudaErrorInvalidDevice);
}

TEST_F(StreamTest, EventsTimeOnlyWorkThatHasRun) {
  cudaEvent_t end = NewEvent();
  cudaEvent_t untimed = NewEvent(cudaEventDisableTiming);
  cudaEventRecord(event_, first_);
  AddOne(first_);
  cudaEventRecord(untimed, first_);
  cudaEventRecord(end, first_);
  float milliseconds = 0;
  EXPECT_EQ(cudaEventElapsedTime(&milliseconds, event_, end), cudaErrorNotReady);
  ASSERT_EQ(cudaEventSynchronize(end), cudaSuccess);
  EXPECT_EQ(cudaEventElapsedTime(&milliseconds, event_, end), cudaSuccess);
  EXPECT_GT(milliseconds, 0);
  EXPECT_EQ(cudaEventElapsedTime(&milliseconds, event_, untimed), cudaErrorInvalidResourceHandle);
}

TEST_F(StreamTest, AFailedKernelFailsItsDeviceForGood) {
  ASSERT_EQ(Launch(WriteAt, {1, 1, 0, first_}, nullptr), cudaSuccess);
  ASSERT_EQ(Fetch(first_), cudaSuccess);
  EXPECT_EQ(cudaStreamSynchronize(first_), cudaErrorIllegalAddress);
  EXPECT_THAT(*pinned_counter_, IsNan());
  EXPECT_EQ(cudaGetLastError(), cudaErrorIllegalAddress);
  EXPECT_EQ(cudaGetLastError(), cudaErrorIllegalAddress);
  EXPECT_EQ(AddOne(second_), cudaErrorIllegalAddress);
  ASSERT_EQ(cudaSetDevice(1), cudaSuccess);
  EXPECT_THAT(Download(Upload({3}), 1), ElementsAre(3));
}

TEST_F(StreamTest, AGraphRunsAtEachLaunchAndIsCounted) {
  const Counters before = TheControl().counters();
  const auto fork_and_join = [&] {
    AddOne(first_);
    Link(first_, second_);
    AddOne(second_);
    Link(second_, first_);
    Fetch(first_);
  };
  ASSERT_EQ(CaptureOf(fork_and_join), cudaSuccess);
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaGraphInstantiate(&executable, graph_), cudaSuccess);
  ASSERT_EQ(cudaGraphDestroy(graph_), cudaSuccess);
  AddOne(second_);
  for (int i = 0; i < 3; ++i) ASSERT_EQ(cudaGraphLaunch(executable, second_), cudaSuccess);
  ASSERT_EQ(cudaGraphExecDestroy(executable), cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(second_), cudaSuccess);
  EXPECT_EQ(*pinned_counter_, 7);
  Allocate(1);

  const Counters after = TheControl().counters();
  EXPECT_EQ(after.launches - before.launches, 1);
  EXPECT_EQ(after.graph_launches - before.graph_launches, 3);
  EXPECT_EQ(after.kernels - before.kernels, 7);
  EXPECT_EQ(after.synchronizations - before.synchronizations, 1);
  EXPECT_EQ(after.allocations - before.allocations, 1);
  EXPECT_EQ(after.live_allocations - before.live_allocations, 1);
  EXPECT_EQ(after.pageable_copies, before.pageable_copies);
  EXPECT_EQ(after.violations, before.violations);
}

TEST_F(StreamTest, ACaptureRefusesWhatCudaRefuses) {
  void* pointer = nullptr;
  cudaEvent_t outside = NewEvent();
  cudaEventRecord(outside, second_);
  const std::pair<std::function<cudaError_t()>, cudaError_t> cases[] = {
      {[&] { return cudaMalloc(&pointer, 4); }, cudaErrorStreamCaptureUnsupported},
      {[&] { return cudaMallocHost(&pointer, 4); }, cudaErrorStreamCaptureUnsupported},
      {[&] { return cudaFree(counter_); }, cudaErrorStreamCaptureUnsupported},
      {[&] { return cudaStreamSynchronize(first_); }, cudaErrorStreamCaptureUnsupported},
      {[&] { return cudaStreamSynchronize(second_); }, cudaErrorStreamCaptureUnsupported},
      {[&] { return cudaStreamQuery(first_); }, cudaErrorStreamCaptureUnsupported},
      {[&] { return cudaDeviceSynchronize(); }, cudaErrorStreamCaptureUnsupported},
      {[&] { return cudaStreamWaitEvent(first_, outside); }, cudaErrorStreamCaptureIsolation},
      {[&] { return cudaEventRecord(event_, first_), cudaEventSynchronize(event_); },
       cudaErrorCapturedEvent},
  };
  for (const auto& refused : cases) {
    const auto calls = [&] {
      EXPECT_EQ(refused.first(), refused.second) << "case " << &refused - cases;
      EXPECT_EQ(AddOne(first_), cudaErrorStreamCaptureInvalidated);
    };
    EXPECT_EQ(CaptureOf(calls), cudaErrorStreamCaptureInvalidated);
    EXPECT_EQ(graph_, nullptr);
  }
  EXPECT_EQ(CaptureOf([&] { Link(first_, second_), AddOne(second_); }),
            cudaErrorStreamCaptureUnjoined);
  EXPECT_EQ(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal),
            cudaErrorStreamCaptureUnsupported);
  EXPECT_EQ(cudaStreamEndCapture(first_, &graph_), cudaErrorIllegalState);
  first_ = NewStream(0);
  EXPECT_EQ(CaptureOf([&] { EXPECT_EQ(AddOne(nullptr), cudaErrorStreamCaptureImplicit); }),
            cudaErrorStreamCaptureInvalidated);
}

TEST_F(StreamTest, TheModeOfACaptureDecidesWhoMayAllocate) {
  const auto allocate = [] {
    void* pointer = nullptr;
    if (cudaMalloc(&pointer, 4) == cudaSuccess) cudaFree(pointer);
  };
  const auto elsewhere = [&] { std::thread(allocate).join(); };
  EXPECT_EQ(CaptureOf(allocate, cudaStreamCaptureModeRelaxed), cudaSuccess);
  EXPECT_EQ(CaptureOf(elsewhere, cudaStreamCaptureModeThreadLocal), cudaSuccess);
  EXPECT_EQ(CaptureOf(elsewhere, cudaStreamCaptureModeGlobal), cudaErrorStreamCaptureInvalidated);
  const auto end = [&] {
    EXPECT_EQ(cudaStreamEndCapture(first_, &graph_), cudaErrorStreamCaptureWrongThread);
  };
  CaptureOf([&] { std::thread(end).join(); });
}

}  // namespace
}  // namespace fp8serve::emulator::test
