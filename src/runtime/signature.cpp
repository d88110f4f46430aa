#include "runtime/signature.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace symfuse::detail {

std::string Signature::to_string() const {
  std::string list;
  for (std::size_t i = 0; i < count_; ++i) {
    const Argument& argument = arguments_[i];
    std::string value = argument.text != nullptr ? argument.text : std::to_string(argument.value);
    if (argument.list != nullptr)
      value = fmt::format("[{}]", fmt::join(argument.list, argument.list + argument.value, ", "));
    list += fmt::format("{}{}={}", i == 0 ? "" : ", ", argument.label, value);
  }
  return fmt::format("{}({})", call_, list);
}

}  // namespace symfuse::detail
