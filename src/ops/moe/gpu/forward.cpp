#include "ops/moe/gpu/forward.h"

#include <array>

#include "ops/moe/quota.h"
#include "ops/moe/routing_plan.h"
#include "ops/moe/schedule.h"

namespace symfuse::detail {
namespace {

/// What all layers of a team reuse from call to call.
struct Buffers {
  GpuBuffer contiguous_ids;
  GpuBuffer host_ids{GpuBuffer::Kind::kPinned};
  Schedule schedule;
  Quota quota;
  std::array<RoutingPlan, kGpuPipeline.buffers()> plans;
  std::vector<int64_t> lists;  ///< By rank: where its routes go in the host's workspace.

  std::vector<int64_t> first_sent;  ///< By rank: where its part of an outbox begins.
  std::vector<task::RowMove> moves;
  GpuBuffer token_outbox;

  std::vector<int64_t> expert_rows;  ///< By local expert: first how many it has, and then its next.
  ExpertBatches batches;
  std::vector<task::ExpertRow> rows;
  GpuBuffer result_outbox;
};

/// The schedule's rounds, with tokens and results in the GPUs' workspace, and the lists of routes in the hosts'.
class GpuForward {
 public:
  GpuForward(GpuCall& gpu, Buffers& buffers, const ExpertMap& map, const GpuExperts& experts, const Batch& batch,
             MoeStats& stats)
      : gpu_(gpu),
        call_(gpu.call()),
        buffers_(buffers),
        schedule_(buffers.schedule),
        map_(map),
        experts_(experts),
        batch_(batch),
        stats_(stats),
        workspace_(gpu.workspace(schedule_.workspace_bytes())),
        lists_(lay_out_lists()) {}

  void run() {
    dispatch(0);
    for (int64_t round = 0; round < schedule_.rounds(); ++round) {
      gpu_.meet(Channel::kSent);
      if (round + 1 < schedule_.rounds()) dispatch(round + 1);  // The next tokens travel while these are computed.
      run_experts(round);
      gpu_.meet(Channel::kReturned);
      combine(round);
    }
  }

 private:
  /// The rows that a rank wants of this PE.
  struct Requests {
    std::span<const Route> routes;
    int64_t first_result;
  };

  Address lay_out_lists() {
    if (call_.size() == 1) return {};
    buffers_.lists.assign(1, 0);
    for (int rank = 0; rank < call_.size(); ++rank)
      buffers_.lists.push_back(buffers_.lists.back() + schedule_.token(0, 0, rank, 0) - schedule_.message(0, 0, rank));
    return call_.workspace(buffers_.lists.back() * kGpuPipeline.buffers_for(schedule_.rounds()));
  }

  Address list(int64_t round, int rank) const {
    return lists_ + kGpuPipeline.buffer_of(round) * buffers_.lists.back() + buffers_.lists[rank];
  }
  // Own rows travel too, so every PE's workspace is laid out as the first's.
  GpuAddress token(int64_t round, int rank, int64_t position) const {
    return workspace_ + schedule_.token(round, 0, rank, position);
  }
  GpuAddress result(int64_t round, int64_t row) const { return workspace_ + schedule_.result(round, 0, row); }
  int peer(int step) const { return (call_.rank() + step) % call_.size(); }

  Requests requests(int64_t round, int rank) const {
    const RoutingPlan& own = buffers_.plans[kGpuPipeline.buffer_of(round)];
    if (rank == call_.rank()) return {own.routes(rank), own.first_row(rank)};
    const auto* header = reinterpret_cast<const MessageHeader*>(list(round, rank).local());
    return {{reinterpret_cast<const Route*>(header + 1), static_cast<std::size_t>(header->routes)}, header->first_row};
  }

  /// Shares out an outbox among the peers, `rows(rank)` for each.
  std::byte* divide(GpuBuffer& outbox, int64_t row_bytes, FunctionRef<int64_t(int rank)> rows) const {
    std::vector<int64_t>& first = buffers_.first_sent;
    first.assign(1, 0);
    for (int rank = 0; rank < call_.size(); ++rank)
      first.push_back(first.back() + (rank == call_.rank() ? 0 : rows(rank) * row_bytes));
    return outbox.reserve(gpu_.gpu(), first.back(), "rows for other PEs");
  }

  void send_part(int rank, GpuAddress dest, const std::byte* outbox) const {
    const std::vector<int64_t>& first = buffers_.first_sent;
    gpu_.send(rank, dest, outbox + first[rank], first[rank + 1] - first[rank]);
  }

  void dispatch(int64_t round) {
    const int me = call_.rank();
    RoutingPlan& plan = buffers_.plans[kGpuPipeline.buffer_of(round)];
    plan.build(batch_.expert_ids, schedule_.batches().tokens(me, round), map_, me);
    const int64_t bytes = experts_.token_bytes();
    std::byte* const outbox = divide(buffers_.token_outbox, bytes, [&](int rank) { return plan.tokens_for(rank); });
    buffers_.moves.clear();
    for (int64_t index = 0; index < plan.tokens().count; ++index) {
      for (const auto [rank, position] : plan.deliveries(index)) {
        std::byte* const place =
            rank == me ? token(round, me, position).local() : outbox + buffers_.first_sent[rank] + position * bytes;
        buffers_.moves.push_back(experts_.move(row_of(batch_.x, plan.tokens().first + index), place));
      }
    }
    experts_.encode(gpu_, buffers_.moves);

    Transport& transport = call_.job().transport();
    for (int step = 1; step < call_.size(); ++step) {
      const int rank = peer(step);
      send_part(rank, token(round, me, 0), outbox);
      const int pe = call_.group().pes()[rank];
      const MessageHeader header{std::ssize(plan.routes(rank)), plan.first_row(rank)};
      transport.put(pe, list(round, me), std::as_bytes(std::span(&header, 1)));
      if (header.routes > 0) transport.put(pe, list(round, me) + sizeof header, std::as_bytes(plan.routes(rank)));
    }
  }

  void run_experts(int64_t round) {
    std::vector<int64_t>& expert_rows = buffers_.expert_rows;
    expert_rows.assign(map_.mine.size(), 0);
    for (int rank = 0; rank < call_.size(); ++rank) {
      for (const Route& route : requests(round, rank).routes) ++expert_rows[route.local_expert];
    }
    experts_.plan(gpu_, buffers_.batches, expert_rows);
    for (std::size_t expert = 0; expert < expert_rows.size(); ++expert) {
      stats_.rows_per_expert[map_.mine[expert]] += expert_rows[expert];
      expert_rows[expert] = buffers_.batches.first_row(static_cast<int64_t>(expert));
    }

    const int64_t bytes = experts_.result_bytes();
    std::byte* const outbox =
        divide(buffers_.result_outbox, bytes, [&](int rank) { return std::ssize(requests(round, rank).routes); });
    buffers_.rows.assign(buffers_.batches.rows(), {});
    for (int rank = 0; rank < call_.size(); ++rank) {
      const Requests wanted = requests(round, rank);
      std::byte* place =
          rank == call_.rank() ? result(round, wanted.first_result).local() : outbox + buffers_.first_sent[rank];
      for (const Route& route : wanted.routes) {
        buffers_.rows[expert_rows[route.local_expert]++] = {token(round, rank, route.token).local(), place,
                                                            route.local_expert};
        place += bytes;
      }
    }
    experts_.run(gpu_, buffers_.batches, buffers_.rows);
    for (int step = 1; step < call_.size(); ++step)
      send_part(peer(step), result(round, requests(round, peer(step)).first_result), outbox);
  }

  void combine(int64_t round) const {
    const RoutingPlan& plan = buffers_.plans[kGpuPipeline.buffer_of(round)];
    const Range tokens = plan.tokens();
    const int64_t slots = batch_.expert_ids.size(1);
    if (tokens.count == 0) return;
    const std::span rows(plan.rows(0).data(), tokens.count * slots);
    gpu_.queue(task::Combine{matrix_of(rows_of(batch_.out, tokens)), result(round, 0).local(), experts_.result_bytes(),
                             gpu_.upload(rows), matrix_of(rows_of(batch_.expert_weights, tokens)), tokens.count, slots,
                             batch_.out.size(1)});
  }

  GpuCall& gpu_;
  Collective& call_;
  Buffers& buffers_;
  const Schedule& schedule_;
  const ExpertMap& map_;
  const GpuExperts& experts_;
  const Batch& batch_;
  MoeStats& stats_;
  const GpuAddress workspace_;
  const Address lists_;
};

}  // namespace

ConstTensorView fetch_ids(Collective& call, Signature& signature, const ConstTensorView& ids, Stream stream) {
  Gpu& gpu = GpuCall::prepare(call, signature, ids.device(), stream);
  auto& buffers = call.state<Buffers>();
  const int64_t bytes = ids.size(0) * ids.size(1) * size_of(ids.dtype());
  const ConstTensorView copy(buffers.host_ids.reserve(gpu, bytes, "the expert ids"), ids.dtype(), ids.shape());
  if (bytes == 0) return copy;
  const void* source = ids.data();
  if (ids.strides() != copy.strides()) {
    const task::Output contiguous{buffers.contiguous_ids.reserve(gpu, bytes, "the expert ids"), ids.dtype(),
                                  ids.size(1)};
    gpu.run(task::CopyMatrix{contiguous, matrix_of(ids), ids.size(0), ids.size(1)}, stream);
    source = contiguous.data;
  }
  gpu.copy(buffers.host_ids.data(), source, bytes, stream);
  gpu.wait(stream);
  return copy;
}

void run_forward(Collective& call, const ExpertMap& map, const GpuExperts& experts, const Batch& batch,
                 const MoeOptions& options, MoeStats& stats) {
  auto& buffers = call.state<Buffers>();
  buffers.schedule.plan(call, {map.size(), experts.token_bytes(), experts.result_bytes(), true}, kGpuPipeline);
  const ConstTensorView ids = buffers.quota.apply(call, batch.expert_ids, map, options);
  stats.dropped_slots = buffers.quota.refused();
  stats.rounds = buffers.schedule.rounds();
  if (stats.rounds == 0) return;
  GpuCall::run(call, options.stream, [&](GpuCall& gpu) {
    GpuForward(gpu, buffers, map, experts, {batch.out, batch.x, ids, batch.expert_weights}, stats).run();
  });
}

}  // namespace symfuse::detail
