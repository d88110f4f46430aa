#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/arithmetic.h"
#include "base/doorbell.h"
#include "base/function_ref.h"
#include "base/pages.h"
#include "symfuse/threads.h"

namespace symfuse::detail {

/// Starts a thread with all signals blocked, so that they keep going to the program's own threads.
std::thread start_thread(const char* name, std::function<void()> body);

/// Runs loops on a fixed number of threads, of which the caller is one. Workers start with the first loop that needs
/// them, and sleep soon after the last.
class ThreadPool {
 public:
  /// Each thread has this much page-aligned memory of its own for a task to use.
  static constexpr int64_t kScratchBytes = 2 * kMiB;
  using Body = FunctionRef<void(int64_t task, std::byte* scratch)>;

  /// Worker `index`, from 1, calls `on_start(index)` first.
  explicit ThreadPool(int threads, Spin spin = Spin::kSharedCore, std::function<void(int)> on_start = {});
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return threads_; }

  /// Hands out tasks [0, count) in order, and returns when all have ended. It rethrows the first exception. Callers
  /// take turns, and a task must not start a loop. Tasks run in the `StandardFloatMode`.
  void parallel_for(int64_t count, Body body);

  /// Cuts [0, count) into runs of at least `grain`, a few for each thread.
  void parallel_ranges(int64_t count, int64_t grain, FunctionRef<void(Range, std::byte* scratch)> body);

  /// Later loops run on the threads of `fork_join`, or on the pool's own if it is empty.
  void borrow(ForkJoin fork_join);

 private:
  void start_workers();
  void stop_workers();
  void run_on_borrowed_threads();
  void work(int index);
  void run_tasks(std::byte* scratch);

  const int threads_;
  const Spin spin_;
  const std::function<void(int)> on_start_;
  Pages scratch_;
  std::vector<std::thread> workers_;
  ForkJoin borrowed_;
  std::mutex turn_;

  // The loop under way. A thread reads `body_` and `count_` only after it has claimed a task, which keeps the loop from
  // ending. So a loop never waits for a worker that is still waking up.
  const Body* body_ = nullptr;
  int64_t count_ = 0;
  std::exception_ptr error_;
  std::atomic<bool> failed_{false};
  alignas(kCacheLine) std::atomic<int64_t> unclaimed_{0};
  std::atomic<bool> stopping_{false};
  Doorbell work_arrived_;
  alignas(kCacheLine) std::atomic<int64_t> unfinished_{0};
  Doorbell work_done_;
};

}  // namespace symfuse::detail
