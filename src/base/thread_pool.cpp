#include "base/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "base/blocked_signals.h"
#include "base/errors.h"
#include "base/float_mode.h"

namespace symfuse::detail {

std::thread start_thread(const char* name, std::function<void()> body) {
  const BlockedSignals blocked;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& refusal) {
    fail_system("start a thread", refusal.code().value());
  }
}

ThreadPool::ThreadPool(int threads, Spin spin, std::function<void(int)> on_start, Locality locality)
    : threads_(threads),
      spin_(spin),
      on_start_(std::move(on_start)),
      locality_(std::move(locality)),
      seats_(threads),
      scratch_(threads * kScratchBytes, "scratch") {
  form_crews();
}

ThreadPool::~ThreadPool() { stop_workers(); }

void ThreadPool::form_crews() {
  // A thread with a counter of its own reads one stretch of memory, and claims without moving a cache line. But every
  // thread ends by looking at all counters, so there are only about this many.
  constexpr int64_t kCrews = 16;
  const int64_t largest_crew = ceil_div(threads_, kCrews);
  const std::vector<int>& cores = locality_.node_of_core;
  for (int seat = 0; seat < threads_; ++seat) {
    const int number = cores.empty() ? 0 : cores[seat * cores.size() / threads_];
    if (nodes_.empty() || nodes_.back().number != number) nodes_.push_back({number, {seat, 0}});
    ++nodes_.back().seats.count;
  }
  for (const auto& [number, seats] : nodes_) {
    for (int64_t index = 0, count = ceil_div(seats.count, largest_crew); index < count; ++index) {
      const Range part = even_part(seats.count, count, index);
      for (Seat& seat : std::span(seats_).subspan(seats.first + part.first, part.count))
        seat.crew = static_cast<int>(crews_.size());
      crews_.emplace_back().seats = seats.part(part.first, part.count);
    }
  }
}

int ThreadPool::seat_of_this_cpu(int otherwise) const {
  const auto cpu = static_cast<std::size_t>(::sched_getcpu());
  if (cpu >= locality_.core_of_cpu.size()) return otherwise;
  return locality_.core_of_cpu[cpu] * threads_ / static_cast<int>(locality_.node_of_core.size());
}

void ThreadPool::borrow(ForkJoin fork_join) {
  const std::lock_guard turn(turn_);
  stop_workers();
  borrowed_ = std::move(fork_join);
  lender_ = std::this_thread::get_id();
}

bool ThreadPool::is_at_hand() {
  if (threads_ == 1) return false;
  const std::unique_lock turn(turn_, std::try_to_lock);
  return turn && (!borrowed_ || lender_ == std::this_thread::get_id());
}

void ThreadPool::parallel_runs(int64_t count, int64_t longest, Body body) {
  if (count == 0) return;
  const std::lock_guard turn(turn_);
  if (threads_ == 1 || count == 1) {
    const StandardFloatMode mode;
    return body({0, count}, scratch_of(0));
  }
  if (!borrowed_) start_workers();
  body_ = &body;
  unfinished_.store(count, std::memory_order_relaxed);
  for (Crew& crew : crews_) {
    crew.items = scaled_part(count, threads_, crew.seats);
    crew.longest.store(longest, std::memory_order_relaxed);
    crew.unfinished.store(crew.items.count, std::memory_order_relaxed);
    crew.unclaimed.store(crew.items.count, std::memory_order_release);  // Pairs with the claim.
  }
  if (borrowed_) {
    run_on_borrowed_threads();
  } else {
    loops_.fetch_add(1);
    work_arrived_.ring();
  }
  take_part(seat_of_this_cpu(0), scratch_of(0));
  work_done_.wait([&] { return unfinished_.load() == 0; }, spin_);
  if (failed_.load()) {
    failed_.store(false);
    abandoned_.store(false);
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

void ThreadPool::parallel_for(int64_t count, FunctionRef<void(int64_t, std::byte*)> body) {
  parallel_runs(count, 1, [&](Range tasks, std::byte* scratch) {
    for (int64_t task = tasks.first; task < tasks.end(); ++task) body(task, scratch);
  });
}

void ThreadPool::parallel_ranges(int64_t count, int64_t grain, Body body) {
  if (count == 0) return;
  const int64_t parts = std::clamp<int64_t>(count / std::max<int64_t>(grain, 1), 1, threads_ == 1 ? 1 : 8 * threads_);
  parallel_for(parts, [&](int64_t part, std::byte* scratch) { body(even_part(count, parts, part), scratch); });
}

void ThreadPool::parallel_tiles(int64_t rows, int64_t columns, int64_t grain,
                                FunctionRef<void(Range, Range, std::byte*)> body) {
  if (rows == 0 || columns == 0) return;
  const int64_t pieces = std::min(ceil_div(threads_, rows), columns / std::max<int64_t>(grain, 64));
  if (pieces <= 1) {
    return parallel_ranges(rows, grain / columns, [&](Range some, std::byte* scratch) {
      body(some, {0, columns}, scratch);
    });
  }
  parallel_for(rows * pieces, [&](int64_t task, std::byte* scratch) {
    body({task / pieces, 1}, aligned_part(columns, pieces, task % pieces, 64), scratch);
  });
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

/// A borrowed thread takes the seat of the core that it is on, or the next free one. So a scratch stays with its core,
/// in whichever order the threads arrive.
void ThreadPool::run_on_borrowed_threads() {
  const auto join_in = [&] {
    for (int tries = 0, seat = seat_of_this_cpu(0); tries < threads_; ++tries, seat = (seat + 1) % threads_) {
      if (seats_[seat].taken.exchange(true, std::memory_order_acquire)) continue;
      take_part(seat, scratch_of(seat));
      return seats_[seat].taken.store(false, std::memory_order_release);
    }
  };
  try {
    borrowed_(threads_, std::cref(join_in));  // By reference, so that std::function allocates nothing.
  } catch (...) {
    note_exception();  // The caller finishes the loop first.
  }
}

void ThreadPool::note_exception() {
  if (!failed_.exchange(true)) error_ = std::current_exception();
}

void ThreadPool::work(int index) {
  if (on_start_) on_start_(index);
  while (!stopping_.load()) {
    const std::uint64_t seen = loops_.load();
    take_part(seat_of_this_cpu(index), scratch_of(index));
    work_arrived_.wait([&] { return loops_.load() != seen || stopping_.load(); }, spin_);
  }
}

void ThreadPool::take_part(int seat, std::byte* scratch) {
  const StandardFloatMode mode;
  for (std::size_t step = 0; step < crews_.size(); ++step)
    work_off(crews_[(seats_[seat].crew + step) % crews_.size()], scratch);
}

void ThreadPool::work_off(Crew& crew, std::byte* scratch) {
  int64_t done = 0;
  for (int64_t left = 0; (left = crew.unclaimed.load(std::memory_order_relaxed)) > 0;) {
    const int64_t wanted =
        std::clamp<int64_t>(left / (2 * crew.seats.count), 1, crew.longest.load(std::memory_order_relaxed));
    left = crew.unclaimed.fetch_sub(wanted, std::memory_order_acquire);
    if (left <= 0) break;
    const Range run = crew.items.part(crew.items.count - left, wanted);
    done += run.count;
    try {
      if (!abandoned_.load(std::memory_order_relaxed)) (*body_)(run, scratch);
    } catch (...) {
      note_exception();
      abandoned_.store(true, std::memory_order_relaxed);
    }
  }
  if (done == 0 || crew.unfinished.fetch_sub(done) != done) return;
  const int64_t all = crew.items.count;
  if (unfinished_.fetch_sub(all) == all) work_done_.ring();
}

}  // namespace symfuse::detail
