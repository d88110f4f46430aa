#pragma once

#include "kernels/cpu/attention/lookahead.h"
#include "kernels/cpu/attention/states.h"

namespace symfuse::detail {

/// Runs tasks of attention on one thread. Each tile is packed once, and then meets the task's queries a *band* at a
/// time: their scores, their weights and their sums of values, all within the L1 cache.
class Attender {
 public:
  /// The most queries in a task, for `scratch_bytes`.
  static int64_t most_queries(const KernelTable& table, const AttentionRules& rules, int64_t scratch_bytes);

  Attender(const KernelTable& table, const AttentionRules& rules, std::byte* scratch, int64_t queries);

  /// Leaves the states of the task's subtree in `result`.
  void run(const AttentionTask& task, const States& result);

  /// Room in the scratch memory for a result that need not outlive the task.
  States spare_states() const { return pending_states(0); }

 private:
  States pending_states(int level) const;
  void pack_queries();
  States states_for(const Tile& tile, const Tile* next, StateTree& tree, const States& result) const;
  void attend(Tile& tile, const Tile* next, const States& states);
  void measure(Tile& tile);
  void pack(Pack packer, std::byte* panels, const std::byte* const* rows, const float* measures, int64_t size);
  void attend_band(const Tile& tile, Range band, const States& states);
  bool score(const Tile& tile, Range band, Range columns);
  void multiply_keys(const Tile& tile, Range band, Range columns, bool in_pairs);
  void add_values(const Tile& tile, Range band, Range columns, const States& states, const Blend* blends);
  void multiply(const GemmKernel& kernel, TileArgs args, int64_t rows, int64_t columns);

  const KernelTable& table_;
  const AttentionKernels& kernels_;
  const AttentionRules& rules_;
  const GemmKernel& floats_;
  const bool are_keys_in_pairs_;
  const bool are_values_in_pairs_;
  const int64_t depth_;  ///< The keys' size, padded.
  const int64_t most_queries_;

  Carver scratch_;
  float* const scores_;
  float* const sums_;  ///< Also the scores that are computed in floats.
  Query* const queries_;
  std::byte* const query_pairs_;
  std::byte* const key_pairs_;
  std::byte* const value_panels_;
  float* const pending_states_;
  TileWalk walk_;
  float* const query_floats_;
  std::byte* const key_floats_;

  const AttentionTask* task_ = nullptr;
  Lookahead lookahead_;

  // Of the tile at hand.
  Range packed_columns_;
  bool is_direct_ = false;  ///< It has too few queries to be packed.
  alignas(kCacheLine) std::array<float, kChunk> key_lengths_;
  alignas(kCacheLine) std::array<float, kChunk> value_peaks_{};
  float shortest_key_ = 0;
  float longest_key_ = 0;
  bool has_key_pairs_ = false;
  bool has_key_floats_ = false;
};

}  // namespace symfuse::detail
