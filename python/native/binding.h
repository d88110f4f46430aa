// What the parts of the extension module share. The module is private: the package in ../symfuse is the interface, and
// hands over its callers' objects unchecked, so that every refusal here can name the argument and its value.

#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include <symfuse/symfuse.h>

namespace symfuse::python {

namespace nb = nanobind;
using std::int64_t;

void bind_teams(nb::module_& module);
void bind_one_sided(nb::module_& module);
void bind_pins(nb::module_& module);
void bind_point_to_point(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_placements(nb::module_& module);
void bind_moe(nb::module_& module);
void bind_grouped(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_matmuls(nb::module_& module);
void bind_topk(nb::module_& module);
void bind_attention(nb::module_& module);

/// Binds a function whose arguments are positional, and may all be None.
template <class Result, class... Args>
void define(nb::module_& module, const char* name, Result (*function)(Args...)) {
  module.def(name, function, (void(std::type_identity<Args>{}), nb::arg().none())...);
}

/// An argument that never reached the library, so that peers know nothing of it yet.
class BadArgument : public std::invalid_argument {
 public:
  template <class... Args>
  explicit BadArgument(fmt::format_string<Args...> format, Args&&... args)
      : std::invalid_argument(fmt::format(format, std::forward<Args>(args)...)) {}
};

[[noreturn]] void reject(std::string_view name, nb::handle value, std::string_view expected);

template <class T = int64_t>
T integer(std::string_view name, nb::handle value) {
  const auto number = nb::steal(PyNumber_Index(value.ptr()));
  if (T result{}; number.is_valid() && nb::try_cast(number, result)) return result;
  PyErr_Clear();
  using Limits = std::numeric_limits<T>;
  reject(name, value,
         number.is_valid() ? fmt::format("an integer from {} to {}", Limits::min(), Limits::max()) : "an integer");
}

template <class T = int64_t>
std::vector<T> integers(std::string_view name, nb::handle values) {
  if (!nb::isinstance<nb::iterable>(values)) reject(name, values, "a sequence of integers");
  std::vector<T> result;
  for (const nb::handle value : values) {
    if (PyIndex_Check(value.ptr()) == 0) reject(name, values, "a sequence of integers");
    result.push_back(integer<T>(name, value));
  }
  return result;
}

template <class T>
nb::list to_list(const std::vector<T>& values) {
  nb::list list;
  for (const T value : values) list.append(value);
  return list;
}

double real(std::string_view name, nb::handle value);
bool boolean(std::string_view name, nb::handle value);
std::string text(std::string_view name, nb::handle value);
Seconds seconds(std::string_view name, nb::handle value);

/// The position of `value` among `names`, which are in the order of an enumeration.
int position(std::string_view name, nb::handle value, std::initializer_list<const char*> names);

template <class Enum>
Enum choice(std::string_view name, nb::handle value, std::initializer_list<const char*> names) {
  return static_cast<Enum>(position(name, value, names));
}

template <class T>
std::optional<T> unless_none(T (*convert)(std::string_view, nb::handle), std::string_view name, nb::handle value) {
  return value.is_none() ? std::nullopt : std::optional(convert(name, value));
}

/// Lets other Python threads run, and lets `interrupted` run signal handlers, for as long as it lives.
class Unlocked {
 public:
  Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  bool nested_;
  nb::gil_scoped_release release_;
};

/// Calls into the library without the GIL. What a signal handler or a callback raises meanwhile stays pending, and is
/// raised in place of the library's error.
template <class Call>
decltype(auto) unlocked(const Call& call) {
  const Unlocked scope;
  return call();
}

/// For `InitOptions::interrupted`.
bool interrupted();
/// For `InitOptions::interrupted_computing`. It answers only a Ctrl-C that would raise KeyboardInterrupt: a handler of
/// the program's own may do anything, and so runs after the call.
bool interrupted_computing();

}  // namespace symfuse::python
