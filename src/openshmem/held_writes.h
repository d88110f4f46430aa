#pragma once

#include <cstddef>
#include <span>

#include "base/blocked_signals.h"

namespace symfuse::openshmem {

/// Whether this process has a thread besides the caller.
bool has_other_threads();

/// While this lives, a thread that writes to `pages` waits. They are read-only, and the fault's handler holds it.
///
/// The handler stays, since a fault may still be on its way to it afterwards. It passes on all other faults.
class HeldWrites {
 public:
  explicit HeldWrites(std::span<std::byte> pages);
  HeldWrites(const HeldWrites&) = delete;
  HeldWrites& operator=(const HeldWrites&) = delete;
  ~HeldWrites();

 private:
  detail::BlockedSignals blocked_;  ///< A handler that wrote to the pages on this thread would wait for itself.
  std::span<std::byte> pages_;
};

}  // namespace symfuse::openshmem
