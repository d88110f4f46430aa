#include "ops/moe/schedule.h"

#include <algorithm>

#include "ops/moe/routing_plan.h"

namespace symfuse::detail {

void Schedule::plan(Collective& call, int64_t num_experts, RowBytes row_bytes, int64_t ample_rows,
                    Weighting weighting) {
  weighting_ = weighting;
  num_experts_ = num_experts;
  row_bytes_ = row_bytes;
  batches_.resize(call.size());
  messages_.resize(call.size());
  // A round's plans take private memory for each slot, which narrow tokens would let grow past the workspace.
  const int64_t slots_per_round = (int64_t{1} << 19) / call.size();
  int64_t fewest = 0;
  int64_t most = 0;
  int64_t slots = 0;
  for (int rank = 0; rank < call.size(); ++rank) {
    const BatchSize batch = batches_[rank] = call.payload_as<BatchSize>(rank);
    const int64_t tokens_per_round = std::max<int64_t>(1, slots_per_round / std::max<int64_t>(1, batch.slots));
    fewest = std::max(fewest, ceil_div(batch.tokens, tokens_per_round));
    most = std::max(most, batch.tokens);
    slots += batch.tokens * std::min(batch.slots, num_experts);
  }
  if (ample_rows > 0 && !call.group().is_mapped()) {
    fewest = std::max(fewest, std::min({slots / num_experts / ample_rows, kRoundsToOverlap, most}));
  }
  rounds_ = 0;
  const int64_t limit = call.group().workspace_limit();
  if (most == 0 || lay_out(fewest) <= limit) return;

  call.workspace_room(lay_out(most));  // One token from each PE.
  while (most - fewest > 1) {          // `most` rounds fit, and `fewest` do not.
    const int64_t middle = fewest + (most - fewest) / 2;
    (lay_out(middle) <= limit ? most : fewest) = middle;
  }
  lay_out(most);
}

int64_t Schedule::lay_out(int64_t rounds) {
  rounds_ = rounds;
  most_rows_ = 0;
  const bool by_slot = weighting_ == Weighting::kInput;
  const int64_t route_bytes = sizeof(Route) + (by_slot ? sizeof(float) : 0);
  int64_t offset = 0;
  int64_t result_rows = 0;
  for (std::size_t rank = 0; rank < batches_.size(); ++rank) {
    const int64_t tokens = ceil_div(batches_[rank].tokens, rounds);
    const int64_t rows = tokens * (by_slot ? batches_[rank].slots : std::min(batches_[rank].slots, num_experts_));
    const int64_t routes_end = offset + int64_t{sizeof(MessageHeader)} + rows * route_bytes;
    messages_[rank] = {offset, round_up(routes_end, kCacheLine)};
    offset = messages_[rank].tokens + tokens * row_bytes_.token;
    result_rows = std::max(result_rows, rows);
    most_rows_ += rows;
  }
  results_ = offset;
  buffer_bytes_ = offset + result_rows * row_bytes_.result;
  return workspace_bytes();
}

}  // namespace symfuse::detail
