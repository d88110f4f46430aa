#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "base/doorbell.h"
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/transport/hosts.h"
#include "runtime/transport/shared_memory.h"
#include "runtime/transport/waits.h"

namespace symfuse::detail {

enum class Presence {
  kPresent,
  kLeft,         ///< It dropped the job, or closed it.
  kUnwound,      ///< It dropped the job because of an exception.
  kDied,         ///< Its process ended without a word.
  kUnreachable,  ///< The connection to it broke.
};

/// The error for a call that needed `pe`, which is absent.
Error peer_lost(std::string_view call, int pe, Presence absence);

/// What a PE knows of the job's state. Neighbours share a page each, with its doorbell, whom it waits for, its
/// goodbye, and why the job failed. The network adds what it hears of the others.
class Board {
 public:
  /// Collective over `peers`, which are the whole job.
  Board(Bootstrap& peers, const Hosts& hosts, Mapper& mapper);

  const Hosts& hosts() const { return hosts_; }
  int pe() const { return pe_; }
  int pes() const { return static_cast<int>(pages_.size()); }

  /// Rung when something that the neighbour `pe` may be waiting for has changed.
  Doorbell& doorbell(int pe) const { return pages_[pe]->doorbell; }

  /// Costs a system call, so waits ask only once they have begun to sleep.
  Presence presence(int pe) const;

  /// Tells the neighbours that this PE will send nothing more.
  void leave(Presence how);

  /// Notes that `pe`, which is no neighbour, will send nothing more. The first word on it counts.
  void note_absence(int pe, Presence how);

  Sleepers& sleepers() { return *sleepers_; }

  /// A neighbour keeps its own up to date. Any other PE's is its latest answer to `Network::ask_for_waits`.
  const ShownWaits& waits_of(int pe) const { return pages_[pe] != nullptr ? pages_[pe]->waits : heard_waits_[pe]; }
  void note_waits(int pe, const PeSet& awaited) { heard_waits_[pe].show(awaited); }

  bool failed() const { return first_to_fail_->load() != 0; }

  /// Fails the job with `error`, unless it has failed already. Returns the first cause.
  Error fail(const Error& error);

  /// The first cause that this host learned of. The job must have failed.
  Error failure() const;

 private:
  struct Page {
    alignas(kCacheLine) Doorbell doorbell;
    alignas(kCacheLine) ShownWaits waits;
    alignas(kCacheLine) std::atomic<Presence> goodbye;
    // Only the first neighbour's counts: one more than the number of the PE whose `error` is the first cause. That PE
    // writes its record before it competes for this word, so nobody ever waits for a writer that may die.
    alignas(kCacheLine) std::atomic<int> first_to_fail;
    ErrorRecord error;
  };

  void ring_all() const;

  const Hosts& hosts_;
  const int pe_;
  SharedSlices memory_;
  std::vector<Page*> pages_;  ///< By PE; null for those that are no neighbours.
  std::atomic<int>* first_to_fail_;
  std::vector<std::atomic<Presence>> heard_;  ///< By PE.
  std::vector<ShownWaits> heard_waits_;
  std::optional<Sleepers> sleepers_;
  std::mutex failing_;
};

}  // namespace symfuse::detail
