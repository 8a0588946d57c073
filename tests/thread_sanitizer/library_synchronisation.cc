// Debian's Abseil, gRPC and TBB are not built with TSan, which therefore cannot see how they order
// threads. The programs of a TSan build link this file.

#include <dlfcn.h>
#include <grpc/grpc.h>
#include <oneapi/tbb/global_control.h>
#include <sanitizer/tsan_interface.h>

#include <utility>

namespace {

// A loop then stays on the thread that starts it.
const tbb::global_control kNoTbbWorkers(tbb::global_control::max_allowed_parallelism, 1);

// Readers are ordered after writers, but not after one another.
void* ReadersOf(void* mutex) { return static_cast<char*>(mutex) + 1; }

void AcquireAsWriter(void* mutex) {
  __tsan_acquire(mutex);
  __tsan_acquire(ReadersOf(mutex));
}

}  // namespace

// The linker's --wrap sends this project's calls of an absl::Mutex method, but not gRPC's, to the
// body that follows. `Real##name` is the method itself.
#define WRAP(name, mangled, parameters)                              \
  void Real##name parameters asm("__real_" MUTEX_PREFIX mangled);    \
  void Wrapped##name parameters asm("__wrap_" MUTEX_PREFIX mangled); \
  void Wrapped##name parameters

WRAP(Lock, "4LockEv", (void* mutex)) {
  RealLock(mutex);
  AcquireAsWriter(mutex);
}

WRAP(Unlock, "6UnlockEv", (void* mutex)) {
  __tsan_release(mutex);
  RealUnlock(mutex);
}

WRAP(ReaderLock, "10ReaderLockEv", (void* mutex)) {
  RealReaderLock(mutex);
  __tsan_acquire(mutex);
}

WRAP(ReaderUnlock, "12ReaderUnlockEv", (void* mutex)) {
  __tsan_release(ReadersOf(mutex));
  RealReaderUnlock(mutex);
}

WRAP(LockWhen, "8LockWhenERKNS0_9ConditionE", (void* mutex, const void* condition)) {
  RealLockWhen(mutex, condition);
  AcquireAsWriter(mutex);
}

// These take the place of gRPC's functions. Starting an operation comes before its event, and no
// more is promised: gRPC's own locks would order nearly everything, and hide races.
#define NEXT_DEFINITION(function) reinterpret_cast<decltype(&function)>(dlsym(RTLD_NEXT, #function))

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static const auto real = NEXT_DEFINITION(grpc_call_start_batch);
  __tsan_release(tag);
  return real(call, ops, nops, tag, reserved);
}

grpc_call_error grpc_server_request_registered_call(grpc_server* server, void* registered_method,
                                                    grpc_call** call, gpr_timespec* deadline,
                                                    grpc_metadata_array* request_metadata,
                                                    grpc_byte_buffer** optional_payload,
                                                    grpc_completion_queue* cq_bound_to_call,
                                                    grpc_completion_queue* cq_for_notification,
                                                    void* tag_new) {
  static const auto real = NEXT_DEFINITION(grpc_server_request_registered_call);
  __tsan_release(tag_new);
  return real(server, registered_method, call, deadline, request_metadata, optional_payload,
              cq_bound_to_call, cq_for_notification, tag_new);
}

// For the methods that have no route.
grpc_call_error grpc_server_request_call(grpc_server* server, grpc_call** call,
                                         grpc_call_details* details,
                                         grpc_metadata_array* request_metadata,
                                         grpc_completion_queue* cq_bound_to_call,
                                         grpc_completion_queue* cq_for_notification,
                                         void* tag_new) {
  static const auto real = NEXT_DEFINITION(grpc_server_request_call);
  __tsan_release(tag_new);
  return real(server, call, details, request_metadata, cq_bound_to_call, cq_for_notification,
              tag_new);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq, gpr_timespec deadline,
                                      void* reserved) {
  static const auto real = NEXT_DEFINITION(grpc_completion_queue_next);
  const grpc_event event = real(cq, deadline, reserved);
  if (event.type == GRPC_OP_COMPLETE) __tsan_acquire(event.tag);
  return event;
}

// Messages of one connection share read buffers, whose atomic counts are in the library. Giving up
// a slice comes before the release of its buffer, which starts with the count.
namespace {
thread_local void* count_being_lowered = nullptr;
}

void grpc_slice_unref(grpc_slice slice) {
  static const auto real = NEXT_DEFINITION(grpc_slice_unref);
  if (slice.refcount != nullptr) __tsan_release(slice.refcount);
  void* const outer = std::exchange(count_being_lowered, slice.refcount);
  real(slice);
  count_being_lowered = outer;
}

// TSan calls this before it checks a free.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" void __sanitizer_free_hook(void* block) {
  if (block != nullptr && block == count_being_lowered) __tsan_acquire(block);
}
