#include "ops/moe/forward.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/tensors.h"
#include "kernels/cpu/isa.h"
#include "ops/moe/routing_plan.h"
#include "ops/moe/schedule.h"

namespace symfuse::detail {
namespace {

/// Row-wise steps give a thread at least this much, which takes longer than handing it over.
constexpr int64_t kTaskBytes = 64 * kKiB;

/// Where a result row belongs.
struct Origin {
  int pe;
  Address row;
};

/// What all layers of a team reuse from call to call.
struct Buffers {
  Schedule schedule;
  Quota quota;
  std::array<RoutingPlan, 2> plans;  ///< By the round's parity.

  // The rows that this PE computes in a round, grouped by expert.
  std::vector<int64_t> first_row;
  std::vector<int64_t> next_row;
  std::vector<const std::byte*> tokens;
  std::vector<Origin> origins;

  // One wave of them.
  std::vector<Block> blocks;
  std::vector<std::byte*> results;
  Intermediates intermediates;
  Pages unmapped_results;
};

class Forward {
 public:
  Forward(Collective& call, Buffers& buffers, const ExpertMap& map, const Experts& experts, const Batch& batch,
          MoeStats& stats)
      : call_(call),
        transport_(call.job().transport()),
        buffers_(buffers),
        schedule_(buffers.schedule),
        workspace_(call.workspace(schedule_.workspace_bytes())),
        map_(map),
        experts_(experts),
        batch_(batch),
        stats_(stats) {}

  /// Two buffers suffice. A PE sends round r + 2 only after it has combined round r, for which every PE had finished
  /// reading its tokens of round r. And results of round r + 2 can only follow those tokens.
  void run() {
    dispatch(0);
    for (int64_t round = 0; round < schedule_.rounds(); ++round) {
      if (round + 1 < schedule_.rounds()) dispatch(round + 1);  // The next tokens travel while these are computed.
      run_experts(round);                                       // Finished rows go straight back.
      combine(round);                                           // The weighted sum, in slot order.
    }
  }

 private:
  int pe_of(int rank) const { return call_.group().pes()[rank]; }

  void dispatch(int64_t round) {
    const int me = call_.rank();
    RoutingPlan& plan = buffers_.plans[round % 2];
    plan.build(batch_.expert_ids, schedule_.tokens(me, round), map_, buffers_.quota);
    const Address message = workspace_ + schedule_.message(round, me);
    for (int rank = 0; rank < call_.size(); ++rank) {
      const MessageHeader header{std::ssize(plan.routes(rank)), plan.first_row(rank)};
      transport_.put(pe_of(rank), message, std::as_bytes(std::span(&header, 1)));
      if (header.routes > 0) transport_.put(pe_of(rank), message + sizeof header, std::as_bytes(plan.routes(rank)));
    }
    const int64_t bytes = experts_.token_bytes();
    call_.job().pool().parallel_ranges(plan.tokens().count, kTaskBytes / bytes, [&](Range tokens, std::byte* scratch) {
      for (int64_t token = tokens.first; token < tokens.end(); ++token) {
        if (plan.deliveries(token).empty()) continue;
        const std::span encoded(experts_.encode(row_of(batch_.x, plan.tokens().first + token), scratch), bytes);
        for (const auto [rank, position] : plan.deliveries(token)) {
          transport_.put(pe_of(rank), workspace_ + schedule_.token(round, me, position), encoded);
        }
      }
    });
    call_.signal_all(Channel::kSent);
  }

  void run_experts(int64_t round) {
    call_.await_all(Channel::kSent);
    group_by_expert(round);
    std::vector<Block>& blocks = buffers_.blocks;
    blocks.reserve(experts_.wave_rows());
    blocks.clear();
    Range wave;
    for (int64_t expert = 0; expert < std::ssize(map_.mine); ++expert) {
      const int64_t rows = buffers_.first_row[expert + 1] - buffers_.first_row[expert];
      stats_.rows_per_expert[map_.mine[expert]] += rows;
      for (int64_t part = 0, parts = ceil_div(rows, kBlockRows); part < parts; ++part) {
        const int64_t height = even_part(rows, parts, part).count;
        if (wave.count + height > experts_.wave_rows()) {
          run_wave(wave);
          blocks.clear();
          wave = {wave.end(), 0};
        }
        blocks.push_back({expert, {wave.count, height}});
        wave.count += height;
      }
    }
    if (wave.count > 0) run_wave(wave);
    call_.signal_all(Channel::kReturned);
  }

  /// Calls `visit(rank, route, result row)` for each route that arrived.
  template <class Visit>
  void for_each_route(int64_t round, Visit visit) const {
    for (int rank = 0; rank < call_.size(); ++rank) {
      const auto* header =
          reinterpret_cast<const MessageHeader*>((workspace_ + schedule_.message(round, rank)).local());
      const auto* routes = reinterpret_cast<const Route*>(header + 1);
      for (int64_t i = 0; i < header->routes; ++i) visit(rank, routes[i], header->first_row + i);
    }
  }

  /// A counting sort of pointers: the tokens stay where they arrived.
  void group_by_expert(int64_t round) {
    std::vector<int64_t>& first_row = buffers_.first_row;
    first_row.assign(map_.mine.size() + 1, 0);
    for_each_route(round, [&](int /*rank*/, Route route, int64_t /*row*/) { ++first_row[route.local_expert + 1]; });
    std::partial_sum(first_row.begin(), first_row.end(), first_row.begin());
    buffers_.next_row = first_row;
    buffers_.tokens.resize(schedule_.most_rows());
    buffers_.origins.resize(schedule_.most_rows());
    for_each_route(round, [&](int rank, Route route, int64_t row) {
      const int64_t index = buffers_.next_row[route.local_expert]++;
      buffers_.tokens[index] = (workspace_ + schedule_.token(round, rank, route.token)).local();
      buffers_.origins[index] = {pe_of(rank), workspace_ + schedule_.result(round, row)};
    });
  }

  /// The GEMM writes its tiles straight into the memory of the token's PE. If that is not mapped, whole rows follow.
  void run_wave(Range rows) {
    const std::span origins = std::span(buffers_.origins).subspan(rows.first, rows.count);
    const int64_t bytes = experts_.result_bytes();
    std::vector<std::byte*>& results = buffers_.results;
    results.resize(experts_.wave_rows());
    for (int64_t i = 0; i < rows.count; ++i) {
      results[i] = transport_.peer_pointer(origins[i].pe, origins[i].row);
      if (results[i] != nullptr) continue;
      buffers_.unmapped_results.reserve(experts_.wave_rows() * bytes, "the experts' results");
      results[i] = buffers_.unmapped_results.data() + i * bytes;
    }
    experts_.run({buffers_.blocks, std::span(buffers_.tokens).subspan(rows.first, rows.count), results},
                 buffers_.intermediates, [&] { call_.check_peers(); });
    for (int64_t i = 0; i < rows.count; ++i) {
      if (transport_.peer_pointer(origins[i].pe, origins[i].row) != nullptr) continue;
      transport_.put(origins[i].pe, origins[i].row, std::span(results[i], bytes));
    }
  }

  void combine(int64_t round) {
    call_.await_all(Channel::kReturned);
    const RoutingPlan& plan = buffers_.plans[round % 2];
    const FloatKernels& kernels = kernels_for(call_.job().kernels(), batch_.out.dtype());
    const ConstTensorView& factors = batch_.expert_weights;
    const int64_t grain = kTaskBytes / (experts_.result_bytes() * (batch_.slots() + 1));
    call_.job().pool().parallel_ranges(plan.tokens().count, grain, [&](Range tokens, std::byte* scratch) {
      static_assert(kMaxSlots * (sizeof(std::byte*) + sizeof(float)) <= ThreadPool::kScratchBytes);
      auto* const rows = reinterpret_cast<const std::byte**>(scratch);
      auto* const weights = reinterpret_cast<float*>(rows + batch_.slots());
      for (int64_t index = tokens.first; index < tokens.end(); ++index) {
        const int64_t token = plan.tokens().first + index;
        int64_t terms = 0;
        for (int64_t slot = 0; slot < batch_.slots(); ++slot) {
          const int64_t row = plan.rows(index)[slot];
          if (row == RoutingPlan::kNoRow) continue;
          rows[terms] = (workspace_ + schedule_.result(round, row)).local();
          weights[terms++] = load_float(row_of(factors, token), factors.dtype(), slot * factors.stride(1));
        }
        kernels.weighted_sum(row_of(batch_.out, token), rows, weights, terms, batch_.out.size(1));
      }
    });
  }

  Collective& call_;
  Transport& transport_;
  Buffers& buffers_;
  const Schedule& schedule_;
  const Address workspace_;
  const ExpertMap& map_;
  const Experts& experts_;
  const Batch& batch_;
  MoeStats& stats_;
};

}  // namespace

void run_forward(Collective& call, const ExpertMap& map, const Experts& experts, const Batch& batch,
                 const MoeOptions& options, MoeStats& stats) {
  auto& buffers = call.state<Buffers>();
  buffers.schedule.plan(call, map.size(),
                        {round_up(experts.token_bytes(), kCacheLine), round_up(experts.result_bytes(), kCacheLine)});
  buffers.quota.agree(call, batch.expert_ids, map, options.capacity);
  stats.rows_per_expert.assign(map.size(), 0);
  stats.rounds = buffers.schedule.rounds();
  if (stats.rounds > 0) Forward(call, buffers, map, experts, batch, stats).run();
  stats.dropped_slots = buffers.quota.refused();
}

}  // namespace symfuse::detail
