#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/arithmetic.h"
#include "base/function_ref.h"

namespace symfuse::detail {

/// Adds `value` to a hash that PEs compare. In a product of 64 bits, a change to the top bit, which is a float's sign,
/// would always have the same effect, and a later value could undo it.
constexpr std::uint64_t mix_hash(std::uint64_t hash, std::uint64_t value) {
  const __uint128_t product = __uint128_t{hash ^ value} * 0x9e3779b97f4a7c15;
  return static_cast<std::uint64_t>(product ^ product >> 64);
}

/// Of values that PEs compare.
std::uint64_t hash_of(std::span<const std::byte> data);

/// Which bytes of something go to the PE with this rank.
using PartFor = FunctionRef<Range(int rank)>;

/// The arguments of a collective call that must be equal on all PEs. They compare a hash of it, and turn it into words
/// only if that differs.
class Signature {
 public:
  explicit Signature(std::string_view call) : call_(call) { mix(call); }

  Signature& add(const char* label, int64_t value) {
    mix(value);
    arguments_.at(count_++) = {label, nullptr, value, nullptr};
    return *this;
  }

  /// Texts end in a zero. They and the labels live until the call is open.
  Signature& add(const char* label, std::string_view text) {
    mix(text);
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): see above.
    arguments_.at(count_++) = {label, text.data(), 0, nullptr};
    return *this;
  }

  Signature& add(const char* label, std::span<const int64_t> list) {
    if (list.empty()) return *this;
    for (const int64_t value : list) mix(value);
    arguments_.at(count_++) = {label, nullptr, std::ssize(list), list.data()};
    return *this;
  }

  /// Sends `payload` along to every PE. It may differ between them, and must live as long as the call.
  void carry(std::span<const std::byte> payload) { payload_ = payload; }

  /// Sends each PE only its `part(rank)` of `payload`, which is all that it then sees. Not for a `Lockstep`.
  void carry(std::span<const std::byte> payload, PartFor part) {
    payload_ = payload;
    part_ = part;
  }

  const std::optional<PartFor>& part() const { return part_; }
  std::span<const std::byte> payload() const { return payload_; }
  std::uint64_t hash() const { return hash_; }

  /// "alloc(count=10, type=floats)".
  std::string to_string() const;

 private:
  struct Argument {
    const char* label;
    const char* text;
    int64_t value;  ///< Or the length of the list.
    const int64_t* list;
  };

  void mix(int64_t value) { hash_ = mix_hash(hash_, value); }

  void mix(std::string_view text) {
    std::uint64_t word = 0;
    for (const char letter : text) word = word * 131 + letter;
    mix(static_cast<int64_t>(word));
  }

  std::string_view call_;
  std::span<const std::byte> payload_;
  std::optional<PartFor> part_;
  std::uint64_t hash_ = 0;
  std::size_t count_ = 0;
  std::array<Argument, 10> arguments_;
};

}  // namespace symfuse::detail
