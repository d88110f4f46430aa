#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>

#include "base/birthplace.h"
#include "base/deadline.h"
#include "base/extensions.h"
#include "base/interruptible.h"
#include "base/settings.h"
#include "base/thread_pool.h"
#include "base/topology.h"
#include "base/trace.h"
#include "kernels/cpu/kernel_table.h"
#include "runtime/copy_engine.h"
#include "runtime/transport/board.h"
#include "runtime/transport/network/network.h"
#include "runtime/transport/transport.h"

namespace symfuse::detail {

class Multiplier;

/// Where this PE runs among the others.
struct Seat {
  CpuSet usable;                       ///< What the PE may use, of which `share` is its part.
  bool is_confined_by_openmp = false;  ///< The thread that called `init` had less than that.
  Share share;
  int threads = 1;
  bool bind = true;
  Spin spin = Spin::kSharedCore;
  // The least that any PE of the job has, for sizes on which PEs must agree.
  int fewest_threads = 1;
  int64_t least_l3 = 0;
};

/// What a wait needs to know to end in an error.
struct Wait {
  std::string_view call;
  /// The PEs that could make the condition true, and whether the one at an index still has to.
  std::span<const int> pes;
  FunctionRef<bool(int index)> awaited;
  /// Counts from when the wait begins to sleep.
  Seconds timeout = Deadline::kNever;
  Subject subject{};
  std::string_view failure{};  ///< As in `WaitOptions`. By default it says which call timed out after how long.
};

/// Transfers that bypass the transport, as a GPU's do.
class SideTransfers {
 public:
  virtual void drain() noexcept = 0;

 protected:
  ~SideTransfers() = default;
};

/// One PE's part of a job: what all of its teams share.
class Job {
 public:
  /// Collective over `peers`.
  Job(Bootstrap& peers, const Identity& identity, const Tuning& tuning, std::shared_ptr<Mapper> mapper);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  /// Never waits for a peer, but gives what it has sent to other hosts a moment to arrive.
  ~Job();

  int pe() const { return board_.pe(); }
  Board& board() { return board_; }
  Transport& transport() { return *transport_; }
  Network* network() const { return network_.get(); }  ///< Null if all PEs are neighbours.
  CopyEngine& copy_engine() { return copy_engine_; }
  ThreadPool& pool() { return pool_; }
  Trace* trace() const { return trace_.get(); }  ///< Null unless the job is traced.
  const KernelTable& kernels() const { return kernels_; }
  Multiplier& multiplier() { return *multiplier_; }
  /// Whether its collectives may use `Hosts::read_memory`.
  bool reads_directly() const { return reads_directly_; }
  const Seat& seat() const { return seat_; }
  Interruptible interruptible() const { return Interruptible(interrupted_computing_); }

  /// As `use_threads` and `bind_thread`.
  void borrow_threads(ForkJoin fork_join);
  void bind_thread();

  /// A layer's name, for a `Subject`.
  std::string_view traced_name(const std::string& name) const { return trace_ ? trace_->keep(name) : ""; }

  /// A `T`, made from `args` on first use, that lives as long as the job. Any thread may ask.
  template <class T, class... Args>
  T& extension(Args&&... args) {
    const std::lock_guard lock(extending_);
    return extensions_.get<T>(std::forward<Args>(args)...);
  }

  /// Collective over `peers`. A segment for the ranks `members` of `peers`, which are the job's PEs `pes`. Null without
  /// members.
  std::unique_ptr<Segment> make_segment(Bootstrap& peers, std::span<const int> members, std::span<const int> pes,
                                        int64_t bytes, std::string_view purpose,
                                        Completion completion = Completion::kByQuiet);

  /// One of the job's extensions, or null.
  SideTransfers* side_transfers() const { return side_transfers_.load(std::memory_order_acquire); }
  void set_side_transfers(SideTransfers* transfers) { side_transfers_.store(transfers, std::memory_order_release); }

  /// Completes every transfer that this PE has started.
  void quiet() {
    drain_local_transfers();
    transport_->quiet();
  }

  /// For destructors: returns when no transfer uses this PE's memory, without asking other hosts what has arrived.
  void settle();

  /// A child of `fork` has copies of the handles and shares the memory, but it is not the PE.
  bool is_in_forked_child() const { return !birthplace_.is_here(); }

  /// Throws if the job has failed or been closed, or belongs to another process.
  void check_usable() {
    if (is_in_forked_child() || board_.failed() || closed_.load(std::memory_order_relaxed)) throw_unusable();
  }

  /// Returns true once `ready` does, and false at the timeout. Throws if the job fails or an awaited PE is lost.
  bool wait(FunctionRef<bool()> ready, const Wait& wait) {
    return wait_or(ready, wait, [](Sleepers::Entry& /*sleeper*/) { return false; });
  }

  /// The same, but the timeout fails the job, with the names of the PEs that are behind it.
  void await(FunctionRef<bool()> ready, const Wait& wait) {
    wait_or(ready, wait, [&](Sleepers::Entry& sleeper) { return blame(ready, wait, sleeper); });
  }

  /// Fails the job if an awaited PE is lost.
  void check_presence(const Wait& wait);

  /// True at most once in 20 ms, for callers that poll and cannot afford `check_presence` every time.
  bool presence_check_due();

  /// Fails the job, lets queued copies end, and throws the first cause.
  [[noreturn]] void fail(const Error& error);

  /// Says goodbye. Later calls throw.
  void close(Presence how = Presence::kLeft);

 private:
  void drain_local_transfers() {
    copy_engine_.drain_queue();
    if (SideTransfers* const side = side_transfers()) side->drain();
  }

  bool wait_or(FunctionRef<bool()> ready, const Wait& wait, FunctionRef<bool(Sleepers::Entry&)> at_timeout) {
    const Traced traced({trace(), wait.subject}, Activity::kWait, "wait");
    const auto ready_or_poll = [&] { return ready() || (network_->poll(), false); };
    if (network_ ? spin_until(ready_or_poll, seat_.spin) : spin_until(ready, seat_.spin)) return true;
    Sleepers::Entry sleeper(board_.sleepers());
    return sleep_until(ready, wait, sleeper) || at_timeout(sleeper);
  }

  bool sleep_until(FunctionRef<bool()> ready, const Wait& wait, Sleepers::Entry& sleeper);
  bool blame(FunctionRef<bool()> ready, const Wait& wait, Sleepers::Entry& sleeper);
  [[noreturn]] void throw_unusable();

  const Birthplace birthplace_;
  const std::shared_ptr<Mapper> mapper_;
  const Interrupted interrupted_;
  const Interrupted interrupted_computing_;
  const KernelTable& kernels_;
  const std::unique_ptr<Trace> trace_;
  const Hosts hosts_;
  const bool reads_directly_;
  const Seat seat_;
  std::optional<Binding> binding_;
  Board board_;
  const std::unique_ptr<Network> network_;
  const std::unique_ptr<Transport> transport_;
  CopyEngine copy_engine_;
  ThreadPool pool_;
  const std::unique_ptr<Multiplier> multiplier_;
  std::atomic<std::uint64_t> segments_made_{0};
  std::atomic<SideTransfers*> side_transfers_{nullptr};
  std::atomic<bool> closed_{false};
  std::atomic<Clock::time_point> next_presence_check_{};
  const int exceptions_at_start_ = std::uncaught_exceptions();
  std::recursive_mutex extending_;
  Extensions extensions_;
};

}  // namespace symfuse::detail
