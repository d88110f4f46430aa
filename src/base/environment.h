#pragma once

#include <charconv>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include "base/errors.h"

namespace symfuse::detail {

/// A variable's value without the blanks that an edited file leaves around it. An empty one counts as not set.
inline std::optional<std::string> lookup(const char* name) {
  const char* raw = std::getenv(name);
  const std::string_view text = raw != nullptr ? raw : "";
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return std::nullopt;
  return std::string(text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first));
}

template <class Number>
Number lookup_number(const char* name, const char* fallback, std::string_view expected = "a whole number") {
  const std::string text = lookup(name).value_or(fallback);
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc{} && *end == '\0', "{} is \"{}\", expected {}", name, text, expected);
  return value;
}

}  // namespace symfuse::detail
