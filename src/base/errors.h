#pragma once

#include <cerrno>
#include <exception>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "symfuse/error.h"

namespace symfuse::detail {

[[noreturn]] void throw_formatted(ErrorCode code, fmt::string_view format, fmt::format_args args);

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw_formatted(code, format, fmt::make_format_args(args...));
}

/// Throws kInvalidArgument unless `condition` holds. The message is formatted only then.
template <class... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (__builtin_expect(!condition, 0)) fail(ErrorCode::kInvalidArgument, format, std::forward<Args>(args)...);
}

/// Throws "cannot <action>: <the system's reason>".
[[noreturn]] void fail_system(std::string_view action, int error = errno);

/// The exception being handled, as an `Error`.
Error current_error();

}  // namespace symfuse::detail
