#include "runtime/signature.h"

#include <cstring>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace symfuse::detail {

/// Four chains keep up with memory. `std::hash` has one, and may differ between hosts.
std::uint64_t hash_of(std::span<const std::byte> data) {
  const int64_t bytes = std::ssize(data);
  std::array<std::uint64_t, 4> chains = {1, 2, 3, 4};
  const auto take = [&](int64_t first, int64_t count) {
    std::array<std::uint64_t, 4> words{};
    std::memcpy(words.data(), data.data() + first, count);
    chains = {mix_hash(chains[0], words[0]), mix_hash(chains[1], words[1]), mix_hash(chains[2], words[2]),
              mix_hash(chains[3], words[3])};
  };
  const int64_t whole = bytes / 32 * 32;
  for (int64_t first = 0; first < whole; first += 32) take(first, 32);
  if (whole < bytes) take(whole, bytes - whole);
  return std::accumulate(chains.begin(), chains.end(), std::uint64_t{0}, mix_hash);
}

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
