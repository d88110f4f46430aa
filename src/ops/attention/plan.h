#pragma once

#include <vector>

#include "ops/attention/problem.h"
#include "ops/attention/shards.h"

namespace symfuse::detail {

/// Cuts one PE's part of a round into tasks for its threads. No cut changes a bit of the result.
class AttentionPlan {
 public:
  /// Some queries, and one of the subtrees that this PE has of their KV head.
  struct Block {
    int64_t kv_head;
    const AttentionProblem::Sequence* sequence;
    Range queries;  ///< Within the sequence.
    int subtree;    ///< Its number among the PE's.
    Range stripes;
    double chunks;  ///< About how many of them the queries see.
    /// The smaller subtrees that it is cut into, each a task. If there are several, they leave their states in a
    /// buffer, from this row on.
    int64_t pieces = 1;
    int64_t first_partial = 0;
  };

  struct Task {
    int64_t block;
    int64_t piece;
  };

  struct Worker {
    int rank;
    int threads;
    int64_t most_queries;  ///< In a task. It is a multiple of 8.
  };

  void make(const AttentionProblem& problem, const ShardMap& shards, Range tokens, const Worker& worker);

  const std::vector<Block>& blocks() const { return blocks_; }
  const std::vector<Task>& tasks() const { return tasks_; }
  /// A few queries of each block that has several pieces, for the threads to merge.
  const std::vector<Task>& merges() const { return merges_; }
  int64_t partial_rows() const { return partial_rows_; }

  static constexpr int64_t kQueriesInAMerge = 8;

 private:
  void list_blocks(const AttentionProblem& problem, const ShardMap& shards, Range tokens, int rank, int64_t queries);
  void list_tasks(int threads);

  std::vector<Block> blocks_;
  std::vector<Task> tasks_;
  std::vector<Task> merges_;
  int64_t partial_rows_ = 0;
};

}  // namespace symfuse::detail
