#include "ops/slicing/slices.h"

#include <algorithm>

#include "base/tensors.h"

namespace symfuse::detail {

/// A buffer is [the pool's tokens] [a lane of outputs for each reader].
SliceExchange::Sizes::Sizes(const Batches& batches, RowBytes row_bytes) {
  if (!joins_outputs(batches)) return;
  for (int group = 0; group < batches.groups(); ++group) lane_rows = std::max(lane_rows, batches.home(group, 0).count);
  const int lanes = batches.group_size() * (batches.are_same() ? batches.groups() : 1);
  tokens_bytes = pools_tokens(batches) ? lane_rows * row_bytes.token : 0;
  buffer_bytes = tokens_bytes + lanes * lane_rows * row_bytes.output;
}

int64_t SliceExchange::bytes_for(const Batches& batches, RowBytes row_bytes, Pipeline pipeline) {
  return Sizes(batches, row_bytes).buffer_bytes * pipeline.buffers_for(batches.rounds());
}

SliceExchange::SliceExchange(Collective& call, const Batches& batches, RowBytes row_bytes, Pipeline pipeline,
                             Address workspace)
    : call_(call),
      batches_(batches),
      row_bytes_(row_bytes),
      pipeline_(pipeline),
      workspace_(workspace),
      sizes_(batches, row_bytes),
      group_(Circle::group(call, batches.group_size())),
      readers_(Circle::group(call, batches.are_same() ? call.size() : batches.group_size())) {}

void SliceExchange::offer_tokens(int64_t round, FunctionRef<void(int64_t, std::byte*)> write) const {
  if (!has_tokens(call_.rank())) return;
  const Lanes lanes = tokens(round);
  const Range own = batches_.tokens(call_.rank(), round);
  const Range place = batches_.in_pool(call_.rank(), round);
  call_.job().pool().parallel_ranges(own.count, 32 * kKiB / row_bytes_.token, [&](Range some, std::byte* /*scratch*/) {
    const Traced traced(call_.tracer(), Activity::kTransfer, "pool tokens");
    for (int64_t i = some.first; i < some.end(); ++i) write(own.first + i, lanes.own_row(place.first + i));
  });
  group_.for_each_other([&](int member) { lanes.offer(member, place); });
}

void SliceExchange::await_tokens(int64_t round, std::vector<const std::byte*>& pool) const {
  group_.await(Channel::kSent, [&](int member) { return has_tokens(group_.rank_of(member)); });
  const Lanes lanes = tokens(round);
  pool.clear();
  for (int member = 0; member < group_.size(); ++member) {
    const std::byte* const first = lanes.row_from(member, std::ssize(pool));
    for (int64_t i = 0, count = batches_.tokens(group_.rank_of(member), round).count; i < count; ++i)
      pool.push_back(first + i * row_bytes_.token);
  }
}

Lanes SliceExchange::outputs(int64_t round) const {
  return {readers_, Channel::kReturned, buffer(round) + sizes_.tokens_bytes, sizes_.lane_rows, row_bytes_.output};
}

void SliceExchange::offer_outputs(int64_t round) const {
  const Lanes lanes = outputs(round);
  const Range all{0, batches_.home(call_.rank() / group_.size(), round).count};
  readers_.for_each_other([&](int member) {
    const int rank = readers_.rank_of(member);
    if (has_tokens(rank)) lanes.offer(member, batches_.are_same() ? all : batches_.in_pool(rank, round));
  });
}

void SliceExchange::await_outputs() {
  if (has_tokens(call_.rank())) readers_.await(Channel::kReturned);
  ++rounds_awaited_;
}

void SliceExchange::join_outputs(int64_t round, const TensorView& out, int64_t offset, int turn) const {
  const Lanes lanes = outputs(round);
  const TensorView own = rows_of(out, batches_.tokens(call_.rank(), round));
  const int64_t size = group_.size();
  const auto slice = [&](int member) { return slice_of(out.size(1), group_.size(), member, turn); };
  if (!batches_.are_same())
    return lanes.join(own, {0, size}, slice, batches_.in_pool(call_.rank(), round).first, offset);
  for (int group = 0; group < batches_.groups(); ++group)
    lanes.join(rows_of(own, batches_.home(group, round)), {group * size, size}, slice, 0, offset);
}

bool SliceExchange::awaits(int rank) const {
  return has_tokens(call_.rank()) && readers_.contains(rank) &&
         call_.signals_from(Channel::kReturned, rank) < batches_.rounds() - rounds_awaited_;
}

}  // namespace symfuse::detail
