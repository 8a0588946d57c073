#include "tests/cuda_emulator/runtime/streams.h"

#include <algorithm>
#include <string>
#include <utility>

#include "tests/cuda_emulator/runtime/memory.h"

namespace fp8serve::emulator {
namespace {

// Races with a stream's older operations are not found.
constexpr size_t kRememberedOperations = 4096;

uint64_t NumberAt(const VectorClock& clock, size_t slot) {
  return slot < clock.size() ? clock[slot] : 0;
}

}  // namespace

void Merge(VectorClock& clock, const VectorClock& other) {
  clock.resize(std::max(clock.size(), other.size()));
  for (size_t i = 0; i < other.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

cudaStreamCaptureMode& ThreadCaptureMode() {
  thread_local cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  return mode;
}

// Operations are numbered across streams, so old clocks say nothing of a slot's next stream.
Stream& Streams::Create(int device, bool blocking) {
  auto slot = std::ranges::find(slots_, nullptr, &std::unique_ptr<Stream>::get);
  if (slot == slots_.end()) slot = slots_.emplace(slot);
  *slot = std::make_unique<Stream>();
  Stream& stream = **slot;
  stream.device = device;
  stream.slot = slot - slots_.begin();
  stream.blocking = blocking;
  stream.clock.resize(stream.slot + 1);
  return stream;
}

// As in CUDA, its pending work stays pending.
void Streams::Destroy(Stream& stream) {
  if (stream.capture != nullptr) stream.capture->invalidated = true;
  if (stream.capture != nullptr && stream.capture->origin == &stream) EndCapture(stream);
  stream.capture = nullptr;
  stream.destroyed = true;
  ReleaseIdleSlots();
}

void Streams::ReleaseIdleSlots() {
  for (auto& stream : slots_) {
    if (stream != nullptr && stream->destroyed && stream->pending.empty()) stream = nullptr;
  }
}

Stream* Streams::Find(cudaStream_t handle) {
  const bool legacy = handle == nullptr || handle == cudaStreamLegacy;
  for (const auto& stream : slots_) {
    if (stream == nullptr || stream->destroyed) continue;
    if (legacy ? stream->legacy && stream->device == CurrentDevice() : stream.get() == handle) {
      return stream.get();
    }
  }
  if (!legacy) return nullptr;
  Stream& stream = Create(CurrentDevice(), true);
  stream.legacy = true;
  return &stream;
}

cudaError_t Streams::Submit(Stream& stream, Work work) {
  if (stream.capture != nullptr) {
    if (stream.capture->invalidated) return cudaErrorStreamCaptureInvalidated;
    stream.capture->nodes.push_back(std::move(work));
    stream.captured_past.resize(stream.capture->nodes.size());
    stream.captured_past.back() = true;
    return cudaSuccess;
  }
  const auto waits_for = [&](const Stream& other) {
    return other.device == stream.device && stream.blocking && other.blocking &&
           (stream.legacy || other.legacy);
  };
  const cudaError_t error =
      SpoilCaptures(waits_for, cudaErrorStreamCaptureImplicit,
                    "the legacy stream was used while a blocking stream was being captured");
  if (error != cudaSuccess) return error;
  for (const auto& other : slots_) {
    if (other != nullptr && waits_for(*other)) Merge(stream.clock, other->clock);
  }
  Merge(stream.clock, host_clock_);
  stream.pending.push_back({++operations_, stream.clock, std::move(work)});
  stream.clock[stream.slot] = operations_;
  return cudaSuccess;
}

cudaError_t Streams::Launch(cudaStream_t handle, Work work) {
  return With(handle, [&](Stream& stream) {
    if (stream.device != CurrentDevice()) {
      return Refuse(cudaErrorInvalidResourceHandle, "a launch on a stream of another device");
    }
    if (stream.capture == nullptr) ++TheMachine().counters.launches;
    return Submit(stream, std::move(work));
  });
}

bool Streams::IsPending(const VectorClock& clock) const {
  return std::ranges::any_of(slots_, [&](const auto& stream) {
    return stream != nullptr && !stream->pending.empty() &&
           stream->pending.front().number <= NumberAt(clock, stream->slot);
  });
}

void Streams::RunUpTo(const VectorClock& clock) {
  for (const auto& stream : slots_) {
    while (stream != nullptr && !stream->pending.empty() &&
           stream->pending.front().number <= NumberAt(clock, stream->slot)) {
      RunFirst(*stream);
    }
  }
}

void Streams::RunFirst(Stream& stream) {
  const Operation& operation = stream.pending.front();
  RunUpTo(operation.after);

  std::vector<TimeSpan> unordered;
  for (const auto& other : slots_) {
    if (other == nullptr) continue;
    const uint64_t ordered = NumberAt(operation.after, other->slot);
    for (auto it = other->finished.rbegin(); it != other->finished.rend(); ++it) {
      if (it->number <= ordered) break;
      unordered.push_back(it->span);
    }
  }
  TheRaceDetector().BeginOperation(std::move(unordered));
  stream.microseconds += operation.work.microseconds;
  cudaError_t& sticky = TheMachine().sticky_errors[stream.device];
  if (sticky == cudaSuccess && HasFault(Fault::kFatal)) sticky = cudaErrorECCUncorrectable;
  if (sticky == cudaSuccess) {
    const Outcome outcome = operation.work.run(stream.device);
    if (!outcome.ok()) sticky = Refuse(outcome.error, outcome.message);
  }
  stream.finished.push_back({operation.number, TheRaceDetector().EndOperation()});
  if (stream.finished.size() > kRememberedOperations) stream.finished.pop_front();
  stream.pending.pop_front();
}

cudaError_t Streams::WaitFor(int device, const VectorClock& clock) {
  if (IsPending(clock)) {
    const Memory::Opened opened(TheMemory());
    RunUpTo(clock);
  }
  Merge(host_clock_, clock);
  ReleaseIdleSlots();
  return TheMachine().sticky_errors[device];
}

cudaError_t Streams::WaitForDevice(int device) {
  VectorClock clock;
  for (const auto& stream : slots_) {
    if (stream != nullptr && stream->device == device) Merge(clock, stream->clock);
  }
  return WaitFor(device, clock);
}

cudaError_t Streams::Poll(int device, const VectorClock& clock, bool& polled) {
  polled = !polled && IsPending(clock);
  return polled ? cudaErrorNotReady : WaitFor(device, clock);
}

cudaError_t Streams::SpoilCaptures(const std::function<bool(const Stream&)>& selected,
                                   cudaError_t error, const std::string& message) {
  bool spoiled = false;
  for (const auto& stream : slots_) {
    if (stream == nullptr || stream->capture == nullptr || !selected(*stream)) continue;
    stream->capture->invalidated = true;
    spoiled = true;
  }
  return spoiled ? Refuse(error, message) : cudaSuccess;
}

cudaError_t Streams::CheckUnsafeCall(const char* call) {
  const auto forbids = [](const Stream& stream) {
    const Capture& capture = *stream.capture;
    if (ThreadCaptureMode() == cudaStreamCaptureModeRelaxed) return false;
    if (capture.thread == std::this_thread::get_id()) {
      return capture.mode != cudaStreamCaptureModeRelaxed;
    }
    return capture.mode == cudaStreamCaptureModeGlobal &&
           ThreadCaptureMode() == cudaStreamCaptureModeGlobal;
  };
  return SpoilCaptures(forbids, cudaErrorStreamCaptureUnsupported,
                       std::string(call) + " was called during a capture");
}

bool Streams::EndCapture(Stream& origin) {
  const std::shared_ptr<Capture> capture = origin.capture;
  const size_t joined = std::count(origin.captured_past.begin(), origin.captured_past.end(), true);
  capture->ended = true;
  for (const auto& stream : slots_) {
    if (stream == nullptr || stream->capture != capture) continue;
    stream->capture = nullptr;
    stream->captured_past.clear();
  }
  return joined == capture->nodes.size();
}

}  // namespace fp8serve::emulator
