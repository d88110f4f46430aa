#pragma once

#include <cstdint>
#include <stdexcept>
#include <string_view>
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

/// For the library's limits, which it would apply only once the inputs have been made.
inline void check_limit(std::string_view name, std::int64_t value, std::int64_t limit, std::string_view scope = "") {
  if (value > limit) throw UsageError("{} is {}, and the limit{} is {}", name, value, scope, limit);
}

}  // namespace symfuse::cli
