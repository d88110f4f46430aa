#pragma once

#include "base/deadline.h"

namespace symfuse::detail {

/// While it lives, the user can interrupt what this thread computes, as they can a wait.
class Interruptible {
 public:
  explicit Interruptible(const Interrupted& interrupted);
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

  /// For every task of a long computation. On a thread that has an `Interruptible`, it throws kInterrupted if the user
  /// has asked for that. A short call never asks: in Python that takes the GIL.
  static void poll();

 private:
  const Interrupted& interrupted_;
  Interruptible* const outer_;
  Clock::time_point next_question_{};
};

}  // namespace symfuse::detail
