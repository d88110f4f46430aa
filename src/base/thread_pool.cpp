#include "base/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <utility>

#include "base/errors.h"
#include "base/float_mode.h"

namespace symfuse::detail {

std::thread start_thread(const char* name, std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  std::thread thread;
  int error = 0;
  try {
    thread = std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& refusal) {
    error = refusal.code().value();
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error != 0) fail_system("start a thread", error);
  return thread;
}

ThreadPool::ThreadPool(int threads, Spin spin, std::function<void(int)> on_start)
    : threads_(threads), spin_(spin), on_start_(std::move(on_start)), scratch_(threads * kScratchBytes, "scratch") {}

ThreadPool::~ThreadPool() { stop_workers(); }

void ThreadPool::borrow(ForkJoin fork_join) {
  const std::lock_guard turn(turn_);
  stop_workers();
  borrowed_ = std::move(fork_join);
}

void ThreadPool::parallel_for(int64_t count, Body body) {
  const std::lock_guard turn(turn_);
  if (threads_ == 1 || count <= 1) {
    const StandardFloatMode mode;
    for (int64_t task = 0; task < count; ++task) body(task, scratch_.data());
    return;
  }
  if (!borrowed_) start_workers();
  body_ = &body;
  count_ = count;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_.store(count);  // Publishes the loop.
  work_arrived_.ring();
  if (borrowed_) run_on_borrowed_threads();
  run_tasks(scratch_.data());
  work_done_.wait([&] { return unfinished_.load() == 0; }, spin_);
  if (failed_.load()) {
    failed_.store(false);
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

void ThreadPool::parallel_ranges(int64_t count, int64_t grain, FunctionRef<void(Range, std::byte*)> body) {
  if (count == 0) return;
  const int64_t parts = std::clamp<int64_t>(count / std::max<int64_t>(grain, 1), 1, threads_ == 1 ? 1 : 8 * threads_);
  parallel_for(parts, [&](int64_t part, std::byte* scratch) { body(even_part(count, parts, part), scratch); });
}

void ThreadPool::start_workers() {
  for (int index = static_cast<int>(workers_.size()) + 1; index < threads_; ++index) {
    workers_.push_back(start_thread("symfuse-worker", [this, index] { work(index); }));
  }
}

void ThreadPool::stop_workers() {
  stopping_.store(true);
  work_arrived_.ring();
  for (std::thread& worker : workers_) worker.join();
  workers_.clear();
  stopping_.store(false);
}

void ThreadPool::run_on_borrowed_threads() {
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> helpers{0};
  const auto join_in = [&] {
    const int index = std::this_thread::get_id() == caller ? 0 : ++helpers;
    if (index < threads_) run_tasks(scratch_.data() + index * kScratchBytes);
  };
  borrowed_(threads_, std::cref(join_in));  // By reference, so that std::function allocates nothing.
}

void ThreadPool::work(int index) {
  if (on_start_) on_start_(index);
  while (!stopping_.load()) {
    run_tasks(scratch_.data() + index * kScratchBytes);
    work_arrived_.wait([&] { return unclaimed_.load() > 0 || stopping_.load(); }, spin_);
  }
}

void ThreadPool::run_tasks(std::byte* scratch) {
  const StandardFloatMode mode;
  for (int64_t left = unclaimed_.load(); left > 0; left = unclaimed_.load()) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    try {
      (*body_)(count_ - left, scratch);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
    if (unfinished_.fetch_sub(1) == 1) work_done_.ring();
  }
}

}  // namespace symfuse::detail
