#include "kernels/cpu/workers.h"

#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_scheduler_observer.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstddef>

#include "absl/container/fixed_array.h"

namespace fp8serve::cpu {
namespace {

// Several times what it costs to hand work to a thread that is awake.
constexpr int64_t kLeastCyclesPerThread = 12'000;

// Two cache lines long, so that no two share one.
struct TaskRun {
  std::atomic<int64_t> next;
  int64_t end;
  std::byte padding[112];
};

}  // namespace

// Linux may wake a worker on the CPU of the thread that woke it, above all in a virtual machine,
// and leave it waiting there for many steps. Such a worker moves itself, and stays unpinned.
class WorkerSpreader final : public tbb::task_scheduler_observer {
 public:
  explicit WorkerSpreader(tbb::task_arena& arena) : task_scheduler_observer(arena) {
    observe(true);
  }
  ~WorkerSpreader() override { observe(false); }

  void NoteCaller() { caller_cpu_.store(sched_getcpu(), std::memory_order_relaxed); }

  void on_scheduler_entry(bool is_worker) override {
    const int cpu = sched_getcpu();
    if (!is_worker || cpu < 0 || cpu != caller_cpu_.load(std::memory_order_relaxed)) return;
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
    cpu_set_t others = allowed;
    CPU_CLR(cpu, &others);
    if (sched_setaffinity(0, sizeof(others), &others) == 0) {
      sched_setaffinity(0, sizeof(allowed), &allowed);
    }
  }

 private:
  std::atomic<int> caller_cpu_ = -1;
};

struct Workers::Arena : tbb::task_arena {
  using tbb::task_arena::task_arena;

  WorkerSpreader spreader{*this};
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
  // Each worker starts on a run of its own, so that from one operation to the next the same data
  // stays in the same cache. It then helps the others, so one that is late or slow delays little.
  absl::FixedArray<TaskRun, 16> runs(used);
  for (int worker = 0; worker < used; ++worker) {
    runs[worker].next.store(tasks * worker / used, std::memory_order_relaxed);
    runs[worker].end = tasks * (worker + 1) / used;
  }
  const auto work = [&](int worker) {
    for (int step = 0; step < used; ++step) {
      TaskRun& run = runs[(worker + step) % used];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        if (const int64_t task = run.next++; task < run.end) body(task, worker);
      }
    }
  };
  arena_->spreader.NoteCaller();
  arena_->execute([&] {
    // Isolation keeps a waiting caller from taking up another stream's work.
    tbb::this_task_arena::isolate(
        [&] { tbb::parallel_for(0, used, work, tbb::static_partitioner()); });
  });
}

}  // namespace fp8serve::cpu
