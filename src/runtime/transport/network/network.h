#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/deadline.h"
#include "base/file_descriptor.h"
#include "runtime/transport/network/inbox.h"
#include "runtime/transport/network/outbox.h"

namespace symfuse::detail {

/// A PE's connections to the PEs that are not its neighbours, and the work of keeping them moving. Any thread may call.
///
/// Nothing moves unless someone drives the wire. A thread that waits does so itself, which saves a wake-up for each
/// message. At all other times a thread of the network's own does, so requests are served while this PE computes or
/// sleeps.
class Network {
 public:
  struct Options {
    Spin spin;
    Seconds timeout;
    Interrupted interrupted;
  };

  /// Collective over `peers`, which are the whole job.
  Network(Bootstrap& peers, Board& board, const OpenWire& open_wire, Options options);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  /// How long a transfer may stand still before that fails the job; zero for no limit.
  void set_timeout(Seconds timeout) { timeout_.store(timeout, std::memory_order_relaxed); }

  /// As in `Inbox`. `withdraw` returns once the memory is `unused`, or nothing can write it any more.
  void expose(std::uint64_t id, const std::shared_ptr<std::byte>& memory, int64_t size);
  void withdraw(std::uint64_t id, FunctionRef<bool()> unused);

  NetworkTraffic traffic();

  /// A message that nobody can be waiting for yet leaves with the next that does not wait, or within about 2 ms.
  enum class Departure { kNow, kWithNext };

  /// Lends the outbox to `send`, and returns the latest ticket.
  Outbox::Ticket post(FunctionRef<void(Outbox&)> send, Departure departure = Departure::kNow);

  /// These return early if the job fails, but only once no buffer is in use any more.
  void await(Outbox::Ticket ticket);
  void await_all();
  /// `await_all` for a destructor: a transfer that stands still for two seconds fails the job.
  void settle();

  /// For a thread that spins while it waits. It calls `hand_over` before it sleeps.
  void poll();
  void hand_over();

  /// Asks the other hosts' PEs whom they wait for. The answers go on the board.
  void ask_for_waits();

  /// Says goodbye, after all that has been sent. It waits for the other hosts only while they keep taking data.
  void leave(Presence how);

 private:
  /// What a wait does about a transfer that stands still.
  struct Patience {
    Seconds longest;  ///< Zero for no limit.
    bool interruptible = false;
    bool fails_the_job = true;
  };

  Patience usual_patience() const { return {timeout_.load(std::memory_order_relaxed), true}; }
  void open(Bootstrap& peers, const OpenWire& open_wire);
  void connect(Bootstrap& peers);
  void confirm(Bootstrap& peers);
  Seconds time_to_connect() const;
  void wait_for_all(Patience patience);
  void wait(FunctionRef<bool()> ended, Patience patience);
  bool sleep_until(FunctionRef<bool()> moved, int pe, Patience patience);
  void end_or_shut(FunctionRef<bool()> over);
  void announce_failure();
  void watch_processes();
  void wake_driver();
  void drive();
  void shut();
  void stop();

  Board& board_;
  const Options options_;
  std::atomic<Seconds> timeout_;

  std::mutex mutex_;  ///< For the next six.
  Outbox outbox_;
  Inbox inbox_;
  std::unique_ptr<Wire> wire_;
  bool failure_announced_ = false;
  bool driver_asleep_ = false;
  std::vector<int> ticks_since_death_;  ///< By PE.

  std::atomic<bool> polled_{false};
  std::atomic<bool> stopping_{false};
  FileDescriptor wake_driver_;
  std::thread driver_;
};

}  // namespace symfuse::detail
