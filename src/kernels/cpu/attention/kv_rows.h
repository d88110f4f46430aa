#pragma once

#include "base/arithmetic.h"
#include "kernels/cpu/attention/table.h"
#include "symfuse/kv_types.h"

namespace symfuse::detail {

/// `type` is fp32, fp16 or bf16.
constexpr KvType kv_type_of(DType type) { return static_cast<KvType>(type); }
constexpr bool is_quantized(KvType type) { return type == KvType::kQ8_0 || type == KvType::kQ4_0; }

/// The keys, or the values, of one head.
struct KvFormat {
  KvType type;
  int64_t size;

  int64_t bytes() const { return bytes_of(type, size); }
  const KvKernels& kernels(const KernelTable& table) const { return table.attention->rows[static_cast<int>(type)]; }
  /// Rounds floats to it.
  void narrow(const KernelTable& table, std::byte* row, const float* values) const;
};

struct HeadFormat {
  KvFormat keys;
  KvFormat values;

  /// Writes the two parts of each row's `Measures`.
  void measure(const KernelTable& table, float* key_lengths, float* value_peaks, const std::byte* const* key_rows,
               const std::byte* const* value_rows, int64_t count) const;
};

/// Where one KV head's rows are: in two arrays, or in the slots of a cache. A slot begins with its key.
struct KvRows {
  const std::byte* keys = nullptr;
  const std::byte* values = nullptr;
  int64_t key_stride = 0;
  int64_t value_stride = 0;

  const std::byte* const* slots = nullptr;  ///< By row.
  int64_t value_offset = 0;
  int64_t measures_offset = 0;

  const std::byte* key(int64_t row) const { return slots != nullptr ? slots[row] : keys + row * key_stride; }
  const std::byte* value(int64_t row) const {
    return slots != nullptr ? slots[row] + value_offset : values + row * value_stride;
  }
};

/// The rows that a sequence attends to. They are its *entries*, and their positions rise.
class Context {
 public:
  /// Without `positions`, a row's number is its position. The last of the `queries` has the last position.
  Context(Indices rows, const int32_t* positions, int64_t queries);

  int64_t size() const { return rows_.size(); }
  int64_t row(int64_t entry) const { return rows_[entry]; }
  bool has_gaps() const { return has_gaps_; }
  int64_t position(int64_t entry) const { return has_gaps_ && entry > 0 ? positions_[rows_[entry]] : first_ + entry; }
  int64_t position_of_query(int64_t query) const { return position(size() - queries_ + query); }

  /// The entries that have these positions.
  Range entries_at(Range positions) const {
    const int64_t first = entries_before(positions.first);
    return {first, entries_before(positions.end()) - first};
  }

 private:
  int64_t entries_before(int64_t position) const;

  Indices rows_;
  const int32_t* positions_;
  int64_t queries_;
  int64_t first_ = 0;
  bool has_gaps_ = false;
};

}  // namespace symfuse::detail
