#pragma once

#include <span>
#include <vector>

#include "base/function_ref.h"
#include "base/pages.h"
#include "kernels/cpu/attention/kv_rows.h"
#include "ops/attention/shards.h"

namespace symfuse::detail {

/// One PE's part of a KV cache. It knows every row's position, which says who owns the row for each KV head. Each head
/// that it owns has a *slot*: the key, the value, and their `Measures`.
class KvStore {
 public:
  static constexpr int32_t kEmpty = -1;

  /// With `latent`, a value is the start of its key.
  KvStore(const HeadFormat& format, bool latent, const ShardMap& shards, int rank);

  /// Those of which it has any part.
  Range heads() const { return heads_; }
  int owner(int64_t head, int64_t row) const { return shards_.owner(head, shard_of_position(positions_[row])); }

  /// By row, up to the highest that was ever reserved.
  std::span<const int32_t> positions() const { return positions_; }
  bool is_filled(int64_t row) const { return row < std::ssize(positions_) && positions_[row] != kEmpty; }

  /// Takes all the memory that `place` will need for these rows.
  void reserve(Indices rows, FunctionRef<int64_t(int64_t index)> position);
  /// Gives `row` this position, or `kEmpty`, and so a slot in the heads for which this PE then owns it.
  void place(int64_t row, int64_t position);
  /// After many rows have been emptied: has the next ones take their slots in the order of the memory.
  void sort_free_slots();

  /// Null if another PE owns it.
  std::byte* slot(int64_t head, int64_t row) const { return slots_[head - heads_.first].by_row[row]; }
  KvRows rows_of(int64_t head) const;

  int64_t value_offset() const { return value_offset_; }
  int64_t measures_offset() const { return measures_offset_; }
  int64_t slot_bytes() const { return measures_offset_ + int64_t{sizeof(Measures)}; }
  int64_t held_bytes() const { return filled_slots_ * slot_bytes(); }

 private:
  struct Slots {
    std::vector<std::byte*> by_row;
    std::vector<std::byte*> free;  ///< The next to be taken is last.
    int64_t made = 0;
  };

  bool owns(int64_t head, int64_t position) const {
    return position != kEmpty && shards_.owner(head, shard_of_position(position)) == rank_;
  }
  void add_free_slots(Slots& slots, int64_t count);

  const ShardMap shards_;
  const int rank_;
  const Range heads_;
  const int64_t value_offset_;
  const int64_t measures_offset_;
  std::vector<int32_t> positions_;
  std::vector<Slots> slots_;  ///< By head.
  int64_t filled_slots_ = 0;
  std::vector<Pages> slabs_;
  int64_t slab_bytes_ = 0;       ///< Of all.
  std::span<std::byte> unused_;  ///< Of the last.
};

}  // namespace symfuse::detail
