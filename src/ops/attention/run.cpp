// One PE's part of a call of attention.

#include "ops/attention/run.h"

#include <limits>
#include <thread>

#include "kernels/cpu/attention/attender.h"
#include "kernels/cpu/isa.h"
#include "ops/attention/exchange.h"
#include "ops/attention/rounds.h"

namespace symfuse::detail {
namespace {

class AttentionRound {
 public:
  using Block = AttentionPlan::Block;

  /// A PE that is alone has no `exchange`.
  AttentionRound(Collective& call, AttentionBuffers& buffers, FunctionRef<KvRows(int64_t)> rows_of,
                 const ShardMap& shards, Range tokens, const AttentionExchange* exchange)
      : call_(call), buffers_(buffers), rows_of_(rows_of), shards_(shards), tokens_(tokens), exchange_(exchange) {}

  void run() {
    const int64_t most_queries = Attender::most_queries(table_, rules_, ThreadPool::kScratchBytes);
    plan_.make(problem_, shards_, tokens_, {call_.rank(), pool_.threads(), most_queries});
    const int64_t partial_bytes = plan_.partial_rows() * pitch_ * int64_t{sizeof(float)};
    if (partial_bytes > buffers_.partials.size()) buffers_.partials.reserve(2 * partial_bytes, "attention's states");

    const std::thread::id caller = std::this_thread::get_id();
    pool_.parallel_for(std::ssize(plan_.tasks()), [&](int64_t task, std::byte* scratch) {
      // No peer can finish the call without this PE's outputs.
      if (std::this_thread::get_id() == caller) call_.check_peers([&](int rank) { return rank != call_.rank(); });
      attend(plan_.tasks()[task], scratch);
    });
    const int64_t merges = std::ssize(plan_.merges());
    const int64_t grain = kMergedBytesInATask * merges / std::max<int64_t>(partial_bytes, 1);
    pool_.parallel_ranges(merges, grain, [&](Range some, std::byte* /*scratch*/) {
      const Traced traced(call_.tracer(), Activity::kCompute, "merge states");
      for (int64_t index = some.first; index < some.end(); ++index) merge_pieces(plan_.merges()[index]);
    });
    if (exchange_ == nullptr) return;
    exchange_->swap_states();
    shards_.for_each_shared_head(call_.rank(), [&](int64_t head) { merge_owners(head); });
    exchange_->gather_outputs();
  }

 private:
  static constexpr int64_t kMergedBytesInATask = 32 * kKiB;

  /// The row in this round of a block's first query.
  int64_t first_row(const Block& block) const {
    return (block.sequence->tokens.first - tokens_.first) * rules_.group + block.queries.first;
  }

  /// A block's result ends up where the states of its first piece are, so for a shared head that is the outbox.
  States states_of(const Block& block, int64_t piece) const {
    if (piece == 0 && shards_.is_shared(block.kv_head))
      return exchange_->outbox(block.kv_head, block.subtree).from(first_row(block));
    return States(buffers_.partials.data(), rules_.format.values.size, pitch_)
        .from(block.first_partial + piece * block.queries.count);
  }

  void attend(const AttentionPlan::Task& task, std::byte* scratch) const {
    const Traced traced(call_.tracer(), Activity::kCompute, "attend");
    const Block& block = plan_.blocks()[task.block];
    const int64_t head = block.kv_head;
    const int64_t first_token = block.sequence->tokens.first;
    const int64_t stripes = block.stripes.count / block.pieces;
    Attender attender(table_, rules_, scratch, block.queries.count);
    const bool is_final = block.pieces == 1 && !shards_.is_shared(head);
    const States states = is_final ? attender.spare_states() : states_of(block, task.piece);
    attender.run({.context = block.sequence->context,
                  .rows = rows_of_(head),
                  .q = problem_.by_query(problem_.q, head, first_token),
                  .mask = problem_.by_query(problem_.mask, head, first_token),
                  .slopes = problem_.slopes.empty() ? nullptr : &problem_.slopes[problem_.first_head(head)],
                  .queries = block.queries,
                  .stripes = block.stripes.part(task.piece * stripes, stripes)},
                 states);
    if (is_final) finish(head, {first_row(block), block.queries.count}, states);
  }

  void merge_pieces(const AttentionPlan::Task& merge) const {
    constexpr int64_t kQueries = AttentionPlan::kQueriesInAMerge;
    const Block& block = plan_.blocks()[merge.block];
    const Range some = Range{0, block.queries.count}.part(merge.piece * kQueries, kQueries);
    StateTree tree(*table_.attention, some.count);
    for (int64_t piece = 0; piece < block.pieces; ++piece)
      tree.add(piece * (block.stripes.count / block.pieces), states_of(block, piece).from(some.first));
    const States& merged = tree.finish();
    if (!shards_.is_shared(block.kv_head)) finish(block.kv_head, {first_row(block) + some.first, some.count}, merged);
  }

  void merge_owners(int64_t head) const {
    const Range owners = shards_.owners(head);
    const Range own = exchange_->rows_of(call_.rank(), head);
    const int64_t grain = kMergedBytesInATask / (owners.count * pitch_ * int64_t{sizeof(float)});
    pool_.parallel_ranges(own.count, grain, [&](Range rows, std::byte* /*scratch*/) {
      const Traced traced(call_.tracer(), Activity::kCompute, "merge states");
      for (int64_t done = 0; done < rows.count; done += AttentionPlan::kQueriesInAMerge) {
        const Range some = rows.part(done, AttentionPlan::kQueriesInAMerge);
        StateTree tree(*table_.attention, some.count);
        for (auto owner = static_cast<int>(owners.first); owner < owners.end(); ++owner) {
          shards_.for_each_subtree(owner, head, [&](int subtree, Range stripes) {
            tree.add(stripes.first, exchange_->states_from(owner, head, subtree).from(some.first));
          });
        }
        finish(head, {own.first + some.first, some.count}, tree.finish());
      }
    });
  }

  /// Turns the states of the whole tree into outputs.
  void finish(int64_t head, Range rows, const States& states) const {
    const ByQuery<std::byte> out = problem_.by_query(problem_.out, head, tokens_.first);
    const int64_t size = rules_.format.values.size;
    const auto narrow = kernels_for(table_, out.type).narrow;
    for (int64_t i = 0; i < rows.count; ++i) {
      const int64_t row = rows.first + i;
      const float sink = problem_.sinks.empty() ? -std::numeric_limits<float>::infinity()
                                                : problem_.sinks[problem_.first_head(head) + row % rules_.group];
      table_.attention->normalize(states.values(i), states.width(), states.total(i), sink);
      narrow(out.row(row, rules_.group), states.values(i), size);
      if (exchange_ != nullptr) narrow(exchange_->output(head, row), states.values(i), size);
    }
  }

  Collective& call_;
  AttentionBuffers& buffers_;
  const FunctionRef<KvRows(int64_t)> rows_of_;
  const ShardMap& shards_;
  const Range tokens_;
  const AttentionExchange* const exchange_;
  const AttentionProblem& problem_ = buffers_.problem;
  const AttentionRules& rules_ = problem_.rules;
  AttentionPlan& plan_ = buffers_.plan;
  const KernelTable& table_ = call_.job().kernels();
  ThreadPool& pool_ = call_.job().pool();
  const int64_t pitch_ = States::pitch_for(rules_.format.values.size);
};

}  // namespace

void run_attention(Collective& call, AttentionBuffers& buffers, FunctionRef<KvRows(int64_t)> rows_of) {
  const AttentionProblem& problem = buffers.problem;
  const int64_t tokens = problem.tokens();
  if (tokens == 0 || problem.kv_heads() == 0) return;
  const ShardMap shards(problem.kv_heads(), call.size());
  if (call.size() == 1) return AttentionRound(call, buffers, rows_of, shards, {0, tokens}, nullptr).run();

  const AttentionExchange::Sizes sizes(call, problem, shards);
  run_in_rounds(call, tokens, sizes.total(), [&](Range some, Address buffer) {
    const AttentionExchange exchange(call, problem, shards, sizes, some, buffer);
    AttentionRound(call, buffers, rows_of, shards, some, &exchange).run();
  });
}

}  // namespace symfuse::detail
