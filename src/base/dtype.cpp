#include "symfuse/dtype.h"

#include <array>
#include <bit>

#include "base/errors.h"
#include "base/float_bits.h"

namespace symfuse {
namespace {

struct Properties {
  std::string_view name;
  std::int64_t size;
};

const Properties& properties_of(DType type) {
  // clang-format off
  static constexpr std::array<Properties, 12> kTypes = {{
      {"fp32", 4}, {"fp16", 2}, {"bf16", 2}, {"fp64", 8},
      {"int8", 1}, {"uint8", 1}, {"int16", 2}, {"uint16", 2}, {"int32", 4}, {"uint32", 4}, {"int64", 8}, {"uint64", 8},
  }};
  // clang-format on
  const auto index = static_cast<std::size_t>(type);
  detail::require(index < kTypes.size(), "{} is not an element type", index);
  return kTypes[index];
}

}  // namespace

std::int64_t size_of(DType type) { return properties_of(type).size; }
std::string_view name_of(DType type) { return properties_of(type).name; }

Float16::Float16(float value) noexcept : bits(detail::narrow_to_fp16<std::uint32_t>(value)) {}
Float16::operator float() const noexcept { return detail::widen_fp16<float>(std::uint32_t{bits}); }

BFloat16::BFloat16(float value) noexcept : bits(detail::round_significand<8, std::uint32_t>(value) >> 16) {}
BFloat16::operator float() const noexcept { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

}  // namespace symfuse
