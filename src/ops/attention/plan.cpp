#include "ops/attention/plan.h"

#include <cmath>

namespace symfuse::detail {
namespace {

/// With more, the threads finish closer together. But a task cannot fetch its first chunk ahead.
constexpr int kTasksForAThread = 4;

/// Packing a chunk costs about as much as its products with this many queries.
constexpr int64_t kCostOfPacking = 10;

/// Cutting the queries repeats the packing of each chunk, and cutting the stripes makes more states to merge. The two
/// cost the same in a task that has this many queries for each chunk.
constexpr double kQueriesForAChunk = 32;

constexpr int64_t kQueryStep = 8;

double cost_of(const AttentionPlan::Block& block) {
  return block.chunks * static_cast<double>(block.queries.count + kCostOfPacking);
}

}  // namespace

void AttentionPlan::make(const AttentionProblem& problem, const ShardMap& shards, Range tokens, const Worker& worker) {
  list_blocks(problem, shards, tokens, worker.rank, worker.most_queries);
  double work = 0;
  for (const Block& block : blocks_) work += block.chunks * static_cast<double>(block.queries.count);
  const auto balanced = static_cast<int64_t>(std::sqrt(kQueriesForAChunk * work / worker.threads));
  if (worker.threads > 1 && balanced < worker.most_queries)
    list_blocks(problem, shards, tokens, worker.rank, std::max(kQueryStep, balanced / kQueryStep * kQueryStep));
  list_tasks(worker.threads);
}

void AttentionPlan::list_blocks(const AttentionProblem& problem, const ShardMap& shards, Range tokens, int rank,
                                int64_t queries) {
  const AttentionRules& rules = problem.rules;
  const Range heads = shards.heads_of(rank);
  blocks_.clear();
  for (int64_t head = heads.first; head < heads.end(); ++head) {
    for (const AttentionProblem::Sequence& sequence : problem.sequences) {
      const Range own = sequence.tokens.within(tokens);
      const int64_t parts = ceil_div(own.count * rules.group, queries);
      for (int64_t part = parts - 1; part >= 0; --part) {  // The last queries see most, so they start first.
        Range some = aligned_part(own.count * rules.group, parts, part, kQueryStep);
        some.first += (own.first - sequence.tokens.first) * rules.group;
        const int64_t entries = rules.entries_seen_by(sequence.context, (some.end() - 1) / rules.group).end() -
                                rules.entries_seen_by(sequence.context, some.first / rules.group).first;
        shards.for_each_subtree(rank, head, [&](int index, Range stripes) {
          const double chunks = static_cast<double>(ceil_div(entries, kChunk) * stripes.count) / kStripes;
          blocks_.push_back({head, &sequence, some, index, stripes, chunks});
        });
      }
    }
  }
}

void AttentionPlan::list_tasks(int threads) {
  double cost = 0;
  for (const Block& block : blocks_) cost += cost_of(block);
  tasks_.clear();
  merges_.clear();
  partial_rows_ = 0;
  for (int64_t index = 0; index < std::ssize(blocks_); ++index) {
    Block& block = blocks_[index];
    const double wanted = std::min(block.chunks, cost_of(block) * threads * kTasksForAThread / (cost + 1e-9) + 0.5);
    while (threads > 1 && block.pieces < block.stripes.count && static_cast<double>(2 * block.pieces) <= wanted)
      block.pieces *= 2;
    for (int64_t piece = 0; piece < block.pieces; ++piece) tasks_.push_back({index, piece});
    if (block.pieces == 1) continue;
    block.first_partial = partial_rows_;
    partial_rows_ += block.pieces * block.queries.count;
    for (int64_t part = 0; part * kQueriesInAMerge < block.queries.count; ++part) merges_.push_back({index, part});
  }
}

}  // namespace symfuse::detail
