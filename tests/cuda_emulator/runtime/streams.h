#pragma once

// Streams, and the capture of their work. Work runs as late as CUDA allows: when the host waits
// for it or for something that depends on it, and on the thread that waits.

#include <cuda_runtime_api.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "tests/cuda_emulator/runtime/machine.h"
#include "tests/cuda_emulator/runtime/race_detector.h"

namespace fp8serve::emulator {

struct Work {
  std::function<Outcome(int device)> run;
  float microseconds = 2.0F;  // made up, for events to measure
};

// For each stream's slot, the number of its last operation that is known to come first.
using VectorClock = std::vector<uint64_t>;

struct Capture {
  CUstream_st* origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool invalidated = false;
  bool ended = false;
  std::vector<Work> nodes;
};

// Which nodes of a capture come before a point in it.
using CapturedPast = std::vector<bool>;

struct Operation {
  uint64_t number;
  VectorClock after;
  Work work;
};

struct FinishedOperation {
  uint64_t number;
  TimeSpan span;
};

}  // namespace fp8serve::emulator

// The toolkit's handles are pointers to structs that it leaves undefined.
struct CUstream_st {
  int device = 0;
  size_t slot = 0;
  bool legacy = false;
  bool blocking = false;  // waits for the legacy stream, and is waited for by it
  bool destroyed = false;
  bool polled = false;
  double microseconds = 0;
  fp8serve::emulator::VectorClock clock;
  std::deque<fp8serve::emulator::Operation> pending;
  std::deque<fp8serve::emulator::FinishedOperation> finished;
  std::shared_ptr<fp8serve::emulator::Capture> capture;
  fp8serve::emulator::CapturedPast captured_past;
};

namespace fp8serve::emulator {

using Stream = CUstream_st;

void Merge(VectorClock& clock, const VectorClock& other);

class Streams {
 public:
  Stream& Create(int device, bool blocking);
  void Destroy(Stream& stream);

  // Calls `body(Stream&)` if the handle is valid. Null is the current device's legacy stream.
  template <class Body>
  cudaError_t With(cudaStream_t handle, const Body& body) {
    Stream* stream = Find(handle);
    if (stream != nullptr) return body(*stream);
    return Refuse(cudaErrorInvalidResourceHandle, "the stream does not exist");
  }

  // Queues the work, or adds it to the stream's capture.
  cudaError_t Submit(Stream& stream, Work work);
  // The same for a kernel or a GEMM, which needs a stream of the current device.
  cudaError_t Launch(cudaStream_t handle, Work work);

  // These run work, and return the sticky error of `device`.
  cudaError_t WaitFor(int device, const VectorClock& clock);
  cudaError_t WaitForDevice(int device);
  // Work that is pending is never ready at the first query, and is run by the second.
  cudaError_t Poll(int device, const VectorClock& clock, bool& polled);

  // Refuses `call`, and spoils the captures, if any of them forbids allocating or waiting.
  cudaError_t CheckUnsafeCall(const char* call);
  // The same if any stream that `selected` accepts is being captured.
  cudaError_t SpoilCaptures(const std::function<bool(const Stream&)>& selected, cudaError_t error,
                            const std::string& message);
  // Returns whether all streams that the capture spread to had rejoined its origin.
  bool EndCapture(Stream& origin);

 private:
  Stream* Find(cudaStream_t handle);
  bool IsPending(const VectorClock& clock) const;
  void RunUpTo(const VectorClock& clock);
  void RunFirst(Stream& stream);
  void ReleaseIdleSlots();

  std::vector<std::unique_ptr<Stream>> slots_;
  VectorClock host_clock_;  // what any host thread has waited for
  uint64_t operations_ = 0;
};

inline Streams& TheStreams() {
  static auto* const streams = new Streams;
  return *streams;
}

// Of the calling thread, as set by cudaThreadExchangeStreamCaptureMode.
cudaStreamCaptureMode& ThreadCaptureMode();

}  // namespace fp8serve::emulator
