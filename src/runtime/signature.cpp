#include "runtime/signature.h"

#include <fmt/core.h>

namespace symfuse::detail {

std::string Signature::to_string() const {
  std::string list;
  for (std::size_t i = 0; i < count_; ++i) {
    const Argument& argument = arguments_[i];
    list += fmt::format("{}{}={}", i == 0 ? "" : ", ", argument.label,
                        argument.text != nullptr ? argument.text : std::to_string(argument.value));
  }
  return fmt::format("{}({})", call_, list);
}

}  // namespace symfuse::detail
