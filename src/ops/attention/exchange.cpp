#include "ops/attention/exchange.h"

#include <cstring>

namespace symfuse::detail {
namespace {

int64_t state_bytes(const AttentionProblem& problem) {
  return States::pitch_for(problem.rules.format.values.size) * int64_t{sizeof(float)};
}

int64_t output_bytes(const AttentionProblem& problem) { return problem.out.size(3) * size_of(problem.out.dtype()); }

}  // namespace

AttentionExchange::Sizes::Sizes(const Collective& call, const AttentionProblem& problem, const ShardMap& shards) {
  const int64_t group = problem.rules.group;
  outputs = round_up(problem.kv_heads() * group * output_bytes(problem), kCacheLine);
  for (int rank = 0; rank < call.size(); ++rank) {
    int64_t own_bytes = 0;
    shards.for_each_shared_head(rank, [&](int64_t head) {
      const int64_t row_bytes = shards.subtrees_of(rank, head) * state_bytes(problem);
      const int64_t owners = shards.owners(head).count;
      own_bytes += group * row_bytes;
      if (call.group().is_mapped()) return;
      inbox_slots = std::max(inbox_slots, 2 * owners - 1);
      inbox_slot = std::max(inbox_slot, ceil_div(group, owners) * row_bytes);
    });
    outbox = std::max(outbox, own_bytes);
  }
}

AttentionExchange::AttentionExchange(Collective& call, const AttentionProblem& problem, const ShardMap& shards,
                                     const Sizes& sizes, Range tokens, Address buffer)
    : call_(call),
      problem_(problem),
      shards_(shards),
      sizes_(sizes),
      tokens_(tokens),
      rows_(tokens.count * problem.rules.group),
      team_(Circle::group(call, call.size())),
      outbox_(buffer + tokens.count * sizes.outputs),
      outputs_(team_, Channel::kReturned, buffer, 0, output_bytes(problem)) {}

/// An outbox is [shared head] [row] [subtree], so what one reader needs lies together.
Address AttentionExchange::in_outbox(int writer, int64_t head, int64_t row) const {
  const int64_t first = shards_.heads_of(writer).first;
  const int64_t before = head != first && shards_.is_shared(first) ? rows_ * shards_.subtrees_of(writer, first) : 0;
  return outbox_ + (before + row * shards_.subtrees_of(writer, head)) * state_bytes(problem_);
}

/// Those who write to one reader have consecutive ranks, and each shares only one head with it.
Address AttentionExchange::in_inbox(int writer) const {
  return outbox_ + tokens_.count * (sizes_.outbox + writer % sizes_.inbox_slots * sizes_.inbox_slot);
}

States AttentionExchange::states_at(std::byte* rows, int writer, int64_t head, int subtree) const {
  const int64_t size = problem_.rules.format.values.size;
  return {rows + subtree * state_bytes(problem_), size, shards_.subtrees_of(writer, head) * States::pitch_for(size)};
}

States AttentionExchange::outbox(int64_t head, int subtree) const {
  return states_at(in_outbox(call_.rank(), head, 0).local(), call_.rank(), head, subtree);
}

States AttentionExchange::states_from(int writer, int64_t head, int subtree) const {
  const Address first = in_outbox(writer, head, rows_of(call_.rank(), head).first);
  std::byte* const there = writer == call_.rank() ? first.local() : call_.mapped(writer, first);
  return states_at(there != nullptr ? there : in_inbox(writer).local(), writer, head, subtree);
}

void AttentionExchange::swap_states() const {
  const int me = call_.rank();
  int64_t lowest = me;
  int64_t end = me + 1;
  shards_.for_each_shared_head(me, [&](int64_t head) {
    const Range owners = shards_.owners(head);
    lowest = std::min(lowest, owners.first);
    end = std::max(end, owners.end());
    for (int64_t step = 1; step < owners.count; ++step) {
      const auto reader = static_cast<int>(owners.first + (me - owners.first + step) % owners.count);
      const Range rows = rows_of(reader, head);
      const Address first = in_outbox(me, head, rows.first);
      if (call_.mapped(reader, first) != nullptr) {
        team_.signal(Channel::kSent, reader);
      } else {
        team_.signal(Channel::kSent, reader, in_inbox(me), {first.local(), in_outbox(me, head, rows.end()).local()});
      }
    }
  });
  if (end - lowest > 1) team_.await(Channel::kSent, [&](int rank) { return rank >= lowest && rank < end; });
}

/// Outputs are [KV head] [row], so those that one PE finishes lie together.
Range AttentionExchange::outputs_of(int rank) const {
  const Range heads = shards_.heads_of(rank);
  if (heads.count == 0) return {};
  const int64_t first = heads.first * rows_ + rows_of(rank, heads.first).first;
  return {first, (heads.end() - 1) * rows_ + rows_of(rank, heads.end() - 1).end() - first};
}

void AttentionExchange::gather_outputs() const {
  team_.for_each_other([&](int reader) { outputs_.offer(reader, outputs_of(call_.rank())); });
  team_.await(Channel::kReturned);
  const int64_t bytes = output_bytes(problem_);
  const auto copy = [&](Range some, std::byte* /*scratch*/) {
    const Traced traced(call_.tracer(), Activity::kTransfer, "gather outputs");
    team_.for_each_other([&](int writer) {
      for (Range left = outputs_of(writer).within(some); left.count > 0;) {
        const int64_t head = left.first / rows_;
        const Range rows = Range{0, rows_}.part(left.first % rows_, left.count);
        const ByQuery<std::byte> out = problem_.by_query(problem_.out, head, tokens_.first);
        const std::byte* from = outputs_.row_from(writer, left.first);
        for (int64_t row = rows.first; row < rows.end(); ++row, from += bytes)
          std::memcpy(out.row(row, problem_.rules.group), from, bytes);
        left = left.part(rows.count, left.count);
      }
    });
  };
  call_.job().pool().parallel_ranges(problem_.kv_heads() * rows_, 64 * kKiB / bytes, copy);
}

}  // namespace symfuse::detail
