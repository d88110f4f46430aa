#pragma once

// What a task's queries see, as a series of tiles.

#include <array>

#include "base/function_ref.h"
#include "kernels/cpu/attention/task.h"

namespace symfuse::detail {

/// Up to `kChunk` rows of keys and values, one in each column. They are a chunk, with a position's remainder as its
/// column, or what one viewer has gathered from a shard. A *viewer* is the queries that have the same sight: a token's
/// heads, unless each has a mask of its own.
struct Tile {
  int64_t stripe;
  Range columns;  ///< All that any viewer sees.
  Range viewers;  ///< Those that have a `Sight` here. One that sees nothing has an empty one.
  Sight* sights;  ///< By viewer.
  float* biases;  ///< Room for each viewer's.
  /// Null where a column has no row.
  std::array<const std::byte*, kChunk> keys;
  std::array<const std::byte*, kChunk> values;
  std::array<int32_t, kChunk> positions;
};

class TileWalk {
 public:
  /// `next` is null for the last tile.
  using Visit = FunctionRef<void(Tile& tile, const Tile* next)>;

  /// Takes memory for that many queries.
  TileWalk(const AttentionKernels& kernels, const AttentionRules& rules, Carver& scratch, int64_t queries);

  /// Visits the tiles that anyone sees, in the order of their stripes.
  void run(const AttentionTask& task, Visit visit);

  /// Those of a run of viewers, from 0 for the task's first.
  Range queries_of(Range viewers) const {
    const Range all =
        Range{(first_viewer_ + viewers.first) * queries_in_a_viewer_, viewers.count * queries_in_a_viewer_};
    const Range own = all.within(task_->queries);
    return {own.first - task_->queries.first, own.count};
  }

 private:
  struct Viewer {
    Range entries;
    const std::byte* mask;
    bool gathers;  ///< In the shard at hand.
  };

  void find_viewers();
  void for_each_chunk(Range stripes, FunctionRef<void(Range entries)> visit) const;
  Sight look(const Viewer& viewer, Range entries, float* bias, int32_t& kept) const;
  bool is_sparse(const Viewer& viewer, Range shard) const;
  void fetch_slots(Range entries) const;
  void add_chunk(int64_t stripe, Range entries);
  void gather(int64_t viewer, Range shard);
  void place(int64_t column, Range entries);
  void hand_over();
  Tile& tile() { return tiles_[added_ % 2]; }

  const AttentionKernels& kernels_;
  const AttentionRules& rules_;
  Viewer* const viewers_;
  std::array<Tile, 2> tiles_;

  const AttentionTask* task_ = nullptr;
  const Visit* visit_ = nullptr;
  int64_t queries_in_a_viewer_ = 0;
  int64_t first_viewer_ = 0;
  int64_t viewer_count_ = 0;
  Range chunks_;  ///< All that any viewer could see.
  int64_t added_ = 0;
};

}  // namespace symfuse::detail
