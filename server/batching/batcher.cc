#include "server/batching/batcher.h"

#include <algorithm>
#include <chrono>
#include <new>
#include <utility>

namespace fp8serve {
namespace {

// Expiries that are closer together than this share a sweep.
constexpr Duration kExpiryInterval = std::chrono::milliseconds(1);

// A sweep visits the whole queue with the lock held, so it is followed by a much longer rest.
Duration RestAfterSweep(const QueueLoad& load) {
  return load.requests / 64 * std::chrono::microseconds(100);
}

void FinishAll(RequestList& requests) {
  for (auto& request : requests) {
    try {
      request->Finish();
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): its destructor answers
    }
    request.reset();
  }
  requests.clear();
}

}  // namespace

Batcher::Batcher(Model& model, const Limits& limits, Clock clock)
    : model_(model),
      concurrency_(model.concurrency()),
      clock_(std::move(clock)),
      queue_(limits),
      regrouping_(limits.max_batch_tokens) {
  for (int i = 0; i < concurrency_; ++i) threads_.emplace_back([this] { Work(); });
  threads_.emplace_back([this] { WatchExpiries(); });
}

Batcher::~Batcher() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_ready_.notify_all();
  expiry_changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Batcher::Submit(std::unique_ptr<QueuedRequest> request, RunOn run_on) {
  RequestList ended;
  std::unique_lock lock(mutex_);
  request->queued_at = clock_();
  absl::Status room = queue_.CheckRoom(*request);
  if (absl::IsUnavailable(room) && request->queued_at >= earliest_sweep_) {
    Sweep(request->queued_at, ended);
    room = queue_.CheckRoom(*request);
  }
  if (!room.ok()) {
    lock.unlock();
    request->job.result = std::move(room);
    ended.push_back(std::move(request));
    FinishAll(ended);
    return;
  }

  // A second lane would wait for the first one's steps, which a network thread must not.
  const bool runs_here = run_on == RunOn::kCallerIfIdle && running_ == 0 && queue_.empty();
  if (!runs_here && request->expiry < next_expiry_) {
    next_expiry_ = request->expiry;
    expiry_changed_.notify_one();
  }
  queue_.Push(std::move(request));
  if (runs_here) {
    RunNextBatch(lock, run_on);
  } else {
    const bool wakes = regrouping_end_ != kNever ? EndsRegrouping() : running_ < concurrency_;
    lock.unlock();
    if (wakes) work_ready_.notify_one();
  }
  FinishAll(ended);
}

QueueLoad Batcher::load() const {
  const std::lock_guard lock(mutex_);
  return queue_.load();
}

void Batcher::Work() {
  while (true) {
    std::unique_lock lock(mutex_);
    work_ready_.wait(lock,
                     [this] { return stopping_ || (!queue_.empty() && running_ < concurrency_); });
    if (queue_.empty()) return;
    RunNextBatch(lock, RunOn::kWorker);
    // With several lanes, one group's copies overlap the other's step.
    if (concurrency_ == 1) Regroup();
  }
}

void Batcher::Regroup() {
  std::unique_lock lock(mutex_);
  const Duration patience = regrouping_.patience();
  if (patience == Duration::zero()) return;
  regrouping_end_ = clock_() + patience;
  work_ready_.wait_for(lock, patience, [this] { return EndsRegrouping(); });
  regrouping_end_ = kNever;
  regrouping_.End(queue_.load());
}

bool Batcher::EndsRegrouping() const {
  return stopping_ || regrouping_.IsComplete(queue_.load()) || next_expiry_ <= regrouping_end_;
}

void Batcher::Sweep(TimePoint now, RequestList& dropped) {
  next_expiry_ = queue_.Sweep(now, dropped);
  earliest_sweep_ = now + RestAfterSweep(queue_.load());
}

void Batcher::WatchExpiries() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const TimePoint now = clock_();
    const TimePoint due = std::max(next_expiry_, earliest_sweep_);
    if (due == kNever) {
      expiry_changed_.wait(lock);
    } else if (now < due) {
      expiry_changed_.wait_for(lock, std::max<Duration>(due - now, kExpiryInterval));
    } else {
      RequestList dropped;
      Sweep(now, dropped);
      lock.unlock();
      FinishAll(dropped);
      lock.lock();
    }
  }
}

void Batcher::RunNextBatch(std::unique_lock<std::mutex>& lock, RunOn run_on) {
  RequestList dropped;
  RequestList batch = queue_.PopBatch(clock_(), dropped);
  ++running_;
  lock.unlock();
  FinishAll(dropped);
  if (!batch.empty()) Compute(batch);

  // Room is made before the answers go out, so a client that waits for one is never refused for it.
  lock.lock();
  --running_;
  queue_.Release(batch);
  if (run_on == RunOn::kWorker) regrouping_.Begin(batch, queue_);
  const bool hands_over = run_on != RunOn::kWorker && !queue_.empty();
  lock.unlock();
  if (hands_over) work_ready_.notify_one();
  FinishAll(batch);
}

void Batcher::Compute(const RequestList& batch) {
  const TimePoint start = clock_();
  try {
    std::vector<Job*> jobs;
    jobs.reserve(batch.size());
    for (const auto& request : batch) jobs.push_back(&request->job);
    model_.Run(jobs);
  } catch (const std::bad_alloc&) {
    for (const auto& request : batch) {
      request->job.result = absl::ResourceExhaustedError("the server is out of memory");
    }
  }
  const TimePoint end = clock_();
  for (const auto& request : batch) {
    request->queue_time = start - request->queued_at;
    request->run_time = end - start;
  }
}

}  // namespace fp8serve
