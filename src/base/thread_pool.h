#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "base/doorbell.h"
#include "base/function_ref.h"
#include "base/locality.h"
#include "base/pages.h"
#include "symfuse/threads.h"

namespace symfuse::detail {

/// Starts a thread with all signals blocked, so that they keep going to the program's own threads.
std::thread start_thread(const char* name, std::function<void()> body);

/// Runs loops on a fixed number of threads, of which the caller is one. Workers start with the first loop that needs
/// them, and sleep soon after the last.
///
/// Each thread has a *seat*, and the seats follow the order of the cores. Neighbouring seats form a *crew*, with a
/// counter of its own to claim work from. A loop is dealt out to the crews in order, so the first part of it runs on
/// the first NUMA node, and so on. A thread whose crew has run out helps the others.
class ThreadPool {
 public:
  /// Each thread has this much page-aligned memory of its own for a task to use.
  static constexpr int64_t kScratchBytes = 4 * kMiB;
  using Body = FunctionRef<void(Range items, std::byte* scratch)>;

  /// The seats on one NUMA node.
  struct Node {
    int number;
    Range seats;
  };

  /// Worker `index`, from 1, calls `on_start(index)` first.
  explicit ThreadPool(int threads, Spin spin = Spin::kSharedCore, std::function<void(int)> on_start = {},
                      Locality locality = {});
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return threads_; }
  std::span<const Node> nodes() const { return nodes_; }
  const Caches& caches() const { return locality_.caches; }

  /// Hands out [0, count) in runs, and returns when all have ended. Runs start about `longest` long, and shrink to one
  /// item for the threads to finish together; a lone thread gets everything at once. After an exception no run begins,
  /// and it rethrows the first. Callers take turns, and a task must not start a loop. Tasks run in the
  /// `StandardFloatMode`.
  void parallel_runs(int64_t count, int64_t longest, Body body);

  /// The same, one item at a time.
  void parallel_for(int64_t count, FunctionRef<void(int64_t task, std::byte* scratch)> body);

  /// Cuts [0, count) into runs of at least `grain`, a few for each thread.
  void parallel_ranges(int64_t count, int64_t grain, Body body);

  /// Cuts a matrix into parts of about `grain` elements or more: runs of rows, or if those are too few, pieces of one
  /// row, which begin at multiples of 64.
  void parallel_tiles(int64_t rows, int64_t columns, int64_t grain,
                      FunctionRef<void(Range rows, Range columns, std::byte* scratch)> body);

  /// Whether a loop is worth starting for a caller that could as well work alone: there are other threads, no loop is
  /// under way, and if they are borrowed, the caller lent them. Any other caller might be one of them.
  bool is_at_hand();

  /// Later loops run on the threads of `fork_join`, or on the pool's own if it is empty.
  void borrow(ForkJoin fork_join);

 private:
  struct alignas(2 * kCacheLine) Crew {  // CPUs fetch lines in pairs.
    Range seats;
    Range items;  ///< Its part of the loop under way.
    std::atomic<int64_t> longest{1};
    std::atomic<int64_t> unclaimed{0};  ///< Below 0 once more threads have asked than it had items for.
    std::atomic<int64_t> unfinished{0};
  };

  struct alignas(kCacheLine) Seat {
    int crew = 0;
    std::atomic<bool> taken{false};  ///< By a borrowed thread.
  };

  void form_crews();
  int seat_of_this_cpu(int otherwise) const;
  std::byte* scratch_of(int seat) const { return scratch_.data() + seat * kScratchBytes; }

  void start_workers();
  void stop_workers();
  void run_on_borrowed_threads();
  void work(int index);
  void take_part(int seat, std::byte* scratch);
  void work_off(Crew& crew, std::byte* scratch);
  void note_exception();

  const int threads_;
  const Spin spin_;
  const std::function<void(int)> on_start_;
  const Locality locality_;
  std::vector<Node> nodes_;
  std::deque<Crew> crews_;
  std::vector<Seat> seats_;
  Pages scratch_;
  std::vector<std::thread> workers_;
  ForkJoin borrowed_;
  std::thread::id lender_;

  alignas(kCacheLine) std::mutex turn_;
  std::exception_ptr error_;
  std::atomic<bool> failed_{false};

  // What idle workers poll. It changes once in a loop. A thread reads `body_` and a crew's `items` only after it has
  // claimed some, which keeps the loop from ending. So a loop never waits for a worker that is still waking up.
  alignas(2 * kCacheLine) std::atomic<std::uint64_t> loops_{0};
  const Body* body_ = nullptr;
  std::atomic<bool> abandoned_{false};  ///< A task has thrown.
  std::atomic<bool> stopping_{false};
  Doorbell work_arrived_;

  // What the caller polls. It changes once for each crew.
  alignas(2 * kCacheLine) std::atomic<int64_t> unfinished_{0};
  Doorbell work_done_;
};

}  // namespace symfuse::detail
