#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "base/function_ref.h"

namespace symfuse::detail {

using Clock = std::chrono::steady_clock;

/// How a thread waits before it sleeps.
enum class Spin {
  kOwnCore,     ///< Every thread has a core: spin for about as long as a sleep would cost many times over.
  kSharedCore,  ///< Whoever we wait for may need this core: yield it, and sleep soon.
};

/// Polls `ready` for a moment, and returns whether it came true.
bool spin_until(FunctionRef<bool()> ready, Spin spin);

/// Lets threads sleep until a condition elsewhere in memory comes true. It works across processes, in shared memory,
/// and all zeros is its initial state. It orders nothing: the condition's own acquire and release do.
class Doorbell {
 public:
  /// Sleeps until the bell rings or `longest` passes, unless `ready` is true by then.
  void sleep(FunctionRef<bool()> ready, Clock::duration longest);

  /// Spins, then sleeps, until `ready`.
  void wait(FunctionRef<bool()> ready, Spin spin);

  /// Wakes all sleepers. No wake-up is lost if the condition was made true by a sequentially consistent operation.
  void ring() {
    if (sleepers_.load() != 0) wake();
  }

 private:
  void wake();

  std::atomic<std::uint32_t> sleepers_{0};
  std::atomic<std::uint32_t> rings_{0};
};

}  // namespace symfuse::detail
