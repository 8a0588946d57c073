#include "kernels/cpu/workers.h"

#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <atomic>

namespace fp8serve::cpu {
namespace {

// Several times what it costs to hand work to a thread that is awake.
constexpr int64_t kLeastCyclesPerThread = 12'000;

}  // namespace

struct Workers::Arena : tbb::task_arena {
  using tbb::task_arena::task_arena;
};

Workers::Workers(int threads)
    : threads_(threads > 0 ? threads : tbb::info::default_concurrency()),
      arena_(std::make_unique<Arena>(std::min(threads_, tbb::info::default_concurrency()))) {}

Workers::~Workers() = default;

int Workers::ThreadsFor(int64_t cycles) const {
  return static_cast<int>(std::clamp<int64_t>(cycles / kLeastCyclesPerThread, 1, threads_));
}

void Workers::Run(int threads, int64_t tasks, absl::FunctionRef<void(int64_t, int)> body) {
  const int used = static_cast<int>(std::min<int64_t>(threads, tasks));
  if (used <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  // Tasks are taken in order, so a thread that wakes late or is descheduled delays little.
  std::atomic<int64_t> next = 0;
  const auto work = [&](int worker) {
    for (int64_t task = next++; task < tasks; task = next++) body(task, worker);
  };
  arena_->execute([&] {
    // Isolation keeps a waiting caller from taking up another stream's work.
    tbb::this_task_arena::isolate(
        [&] { tbb::parallel_for(0, used, work, tbb::simple_partitioner()); });
  });
}

}  // namespace fp8serve::cpu
