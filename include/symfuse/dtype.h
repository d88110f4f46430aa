#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "symfuse/export.h"

namespace symfuse {

/// Element types. Later releases may add more.
enum class DType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
};

/// Bytes per element.
SYMFUSE_API std::int64_t size_of(DType type);

/// "fp32", "bf16", "int8" and so on.
SYMFUSE_API std::string_view name_of(DType type);

/// IEEE binary16, for storage. Narrowing rounds to nearest even.
struct SYMFUSE_API Float16 {
  Float16() = default;
  explicit Float16(float value) noexcept;
  explicit operator float() const noexcept;

  std::uint16_t bits = 0;
};

/// bfloat16, for storage. Narrowing rounds to nearest even.
struct SYMFUSE_API BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value) noexcept;
  explicit operator float() const noexcept;

  std::uint16_t bits = 0;
};

template <class T>
concept Element = std::is_same_v<T, float> || std::is_same_v<T, double> || std::is_same_v<T, Float16> ||
    std::is_same_v<T, BFloat16> ||(std::is_integral_v<T> && !std::is_same_v<T, bool> && sizeof(T) <= 8);

template <Element T>
constexpr DType dtype_of() {
  if (std::is_same_v<T, Float16>) return DType::kFloat16;
  if (std::is_same_v<T, BFloat16>) return DType::kBFloat16;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;
  if (sizeof(T) == 1) return std::is_signed_v<T> ? DType::kInt8 : DType::kUInt8;
  if (sizeof(T) == 2) return std::is_signed_v<T> ? DType::kInt16 : DType::kUInt16;
  if (sizeof(T) == 4) return std::is_signed_v<T> ? DType::kInt32 : DType::kUInt32;
  return std::is_signed_v<T> ? DType::kInt64 : DType::kUInt64;
}

}  // namespace symfuse
