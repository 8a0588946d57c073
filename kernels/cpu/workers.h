#pragma once

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"

namespace fp8serve::cpu {

// A device's threads, which sleep when there is no work. Thread-safe.
class Workers {
 public:
  explicit Workers(int threads);  // 0: one for each CPU that the process may run on
  ~Workers();

  int threads() const { return threads_; }

  // How many threads are worth waking for work that takes one of them about `cycles`.
  int ThreadsFor(int64_t cycles) const;

  // Calls body(task, worker) for each task in [0, tasks), on up to `threads` threads, of which the
  // caller is one. Calls that overlap have different workers, in [0, threads).
  void Run(int threads, int64_t tasks, absl::FunctionRef<void(int64_t, int)> body);

 private:
  struct Arena;

  int threads_;
  std::unique_ptr<Arena> arena_;
};

}  // namespace fp8serve::cpu
