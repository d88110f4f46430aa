#pragma once

#include <stdexcept>
#include <utility>

#include <fmt/core.h>

namespace symfuse::cli {

enum ExitStatus { kSuccess = 0, kFailure = 1, kBadInput = 2 };

/// A bad flag or file.
class UsageError : public std::runtime_error {
 public:
  template <class... Args>
  explicit UsageError(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

}  // namespace symfuse::cli
