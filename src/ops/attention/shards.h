#pragma once

#include <algorithm>
#include <bit>

#include "kernels/cpu/attention/order.h"

namespace symfuse::detail {

/// Which PE has which part of which KV head. The heads' shards lie in a row, and each PE takes an even run of them. So
/// whole heads are dealt out first, and a PE shares at most two with others: its first and its last.
class ShardMap {
 public:
  ShardMap(int64_t heads, int pes) : shards_(heads * kShards), holders_(std::min<int64_t>(pes, shards_)) {}

  int owner(int64_t head, int64_t shard) const {
    return static_cast<int>((head * kShards + shard) * holders_ / shards_);
  }
  Range owners(int64_t head) const { return {owner(head, 0), owner(head, kShards - 1) + 1 - owner(head, 0)}; }
  bool is_shared(int64_t head) const { return owners(head).count > 1; }

  /// Those of which it has any part.
  Range heads_of(int rank) const {
    const Range own = shards_of(rank);
    return {own.first / kShards, ceil_div(own.end(), kShards) - own.first / kShards};
  }

  template <class Visit>
  void for_each_shared_head(int rank, Visit visit) const {
    const Range heads = heads_of(rank);
    if (heads.count > 0 && is_shared(heads.first)) visit(heads.first);
    if (heads.count > 1 && is_shared(heads.end() - 1)) visit(heads.end() - 1);
  }

  /// Calls `visit(index, stripes)` for each of the largest subtrees that `rank` has of `head`. Returns their number.
  template <class Visit>
  int for_each_subtree(int rank, int64_t head, Visit visit) const {
    const Range own = shards_of(rank).within({head * kShards, kShards});
    int index = 0;
    for (int64_t first = own.first, count = 0; first < own.end(); first += count) {
      const int64_t aligned = (first | kShards) & -(first | kShards);
      count = std::min<int64_t>(aligned, std::bit_floor<std::uint64_t>(own.end() - first));
      visit(index++, Range{first % kShards * kStripesInAShard, count * kStripesInAShard});
    }
    return index;
  }
  int subtrees_of(int rank, int64_t head) const {
    return for_each_subtree(rank, head, [](int /*index*/, Range /*stripes*/) {});
  }

 private:
  Range shards_of(int rank) const {
    return rank < holders_ ? scaled_part(shards_, holders_, {rank, 1}) : Range{shards_, 0};
  }

  int64_t shards_;
  int64_t holders_;
};

}  // namespace symfuse::detail
