#pragma once

#include <algorithm>
#include <chrono>
#include <limits>

#include "base/doorbell.h"
#include "symfuse/team.h"

namespace symfuse::detail {

/// A point in time, or never. It counts in floating point, so no timeout is long enough to overflow it.
class Deadline {
 public:
  static constexpr Seconds kNever{std::numeric_limits<double>::infinity()};

  explicit Deadline(Seconds allowed) : allowed_(allowed) {}

  /// For a timeout setting, in which zero means none.
  static Deadline from_setting(Seconds timeout) { return Deadline(timeout.count() == 0 ? kNever : timeout); }

  bool passed() const { return left().count() <= 0; }

  /// The time left, but at most `longest`.
  std::chrono::milliseconds left(std::chrono::milliseconds longest) const {
    return std::chrono::ceil<std::chrono::milliseconds>(std::clamp<Seconds>(left(), Seconds(0), longest));
  }

 private:
  Seconds left() const { return allowed_ - (Clock::now() - start_); }

  Clock::time_point start_ = Clock::now();
  Seconds allowed_;
};

}  // namespace symfuse::detail
