#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "symfuse/export.h"
#include "symfuse/tensor.h"

namespace symfuse {

/// How a `KvCache` stores keys or values. These are GGUF's types. The last two have blocks of 32.
enum class KvType : std::uint8_t { kF32, kF16, kBf16, kQ8_0, kQ4_0 };

/// "f32", "f16", "bf16", "q8_0" or "q4_0".
SYMFUSE_API std::string_view name_of(KvType type);

/// The type of that name.
SYMFUSE_API KvType kv_type_named(std::string_view name);

/// The bytes of `size` values.
SYMFUSE_API std::int64_t bytes_of(KvType type, std::int64_t size);

/// Numbers of rows or of positions: a run, or a list that someone else owns.
class Indices {
 public:
  Indices() = default;
  Indices(RowRange run) : first_(run.first), size_(run.count) {}
  Indices(std::span<const std::int64_t> list) : list_(list.data()), size_(std::ssize(list)) {}
  Indices(const std::vector<std::int64_t>& list) : Indices(std::span(list)) {}

  std::int64_t size() const { return size_; }
  std::int64_t operator[](std::int64_t index) const { return is_run() ? first_ + index : list_[index]; }
  bool is_run() const { return list_ == nullptr; }

 private:
  const std::int64_t* list_ = nullptr;
  std::int64_t first_ = 0;
  std::int64_t size_ = 0;
};

}  // namespace symfuse
