#pragma once

#include <sys/types.h>

#include <atomic>
#include <optional>
#include <vector>

#include "base/doorbell.h"
#include "base/file_descriptor.h"
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/transport/shared_memory.h"

namespace symfuse::detail {

enum class Presence {
  kPresent,
  kLeft,     ///< It dropped the job, or closed it.
  kUnwound,  ///< It dropped the job because of an exception.
  kDied,     ///< Its process ended without a word.
};

/// The control channel of the PEs on one host: a page each, with its doorbell, its goodbye, and why the job failed.
class Board {
 public:
  /// Collective over `peers`, which are the whole job.
  Board(Bootstrap& peers, Mapper& mapper);

  int pe() const { return pe_; }
  int pes() const { return static_cast<int>(processes_.size()); }

  /// Rung when something that `pe` may be waiting for has changed.
  Doorbell& doorbell(int pe) const { return page(pe).doorbell; }

  /// Costs a system call, so waits ask only once they have begun to sleep.
  Presence presence(int pe) const;

  /// Tells the peers that this PE will send nothing more.
  void leave(Presence how);

  bool failed() const { return page(0).first_to_fail.load() != 0; }

  /// Fails the job with `error`, unless it has failed already. Returns the first cause.
  Error fail(const Error& error);

  /// The first cause. The job must have failed.
  Error failure() const;

 private:
  struct Page {
    alignas(kCacheLine) Doorbell doorbell;
    alignas(kCacheLine) std::atomic<Presence> goodbye;
    // Only PE 0's counts: one more than the number of the PE whose `error` is the first cause. That PE writes its
    // record before it competes for this word, so nobody ever waits for a writer that may die.
    alignas(kCacheLine) std::atomic<int> first_to_fail;
    ErrorRecord error;
  };

  struct Process {
    pid_t pid;
    FileDescriptor pidfd;  ///< Unlike a socket, a forked child cannot keep it looking alive.
  };

  Page& page(int pe) const { return *reinterpret_cast<Page*>(pages_.slice(pe)); }
  void ring_all() const;

  int pe_;
  std::vector<Process> processes_;
  SharedSlices pages_;
  std::mutex failing_;
};

}  // namespace symfuse::detail
