#pragma once

#include <pthread.h>

#include <cstdint>

namespace symfuse::detail {

/// Tells the process that made it from a child of `fork`, which has a copy. Unlike `getpid`, asking costs one load.
class Birthplace {
 public:
  Birthplace() {
    [[maybe_unused]] static const int registered = ::pthread_atfork(nullptr, nullptr, [] { ++forks; });
  }

  bool is_here() const { return forks_at_birth_ == forks; }

 private:
  /// Between the first process and this one. It changes only while a new child has no other thread.
  static inline std::uint64_t forks = 0;

  std::uint64_t forks_at_birth_ = forks;
};

}  // namespace symfuse::detail
