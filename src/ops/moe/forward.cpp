#include "ops/moe/forward.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "ops/moe/exchange.h"

namespace symfuse::detail {
namespace {

/// Over a network a call's results leave in about this many waves, so that little remains to be sent after the last.
constexpr int64_t kWavesToOverlap = 16;
constexpr int64_t kLeastWaveBytes = 256 * kKiB;

/// What all layers of a team reuse from call to call.
struct Buffers {
  Schedule schedule;
  Quota quota;
  std::array<RoutingPlan, 2> plans;  ///< By the round's parity.

  // The rows that this PE computes in a round, grouped by expert.
  std::vector<int64_t> first_row;
  std::vector<int64_t> next_row;
  std::vector<const std::byte*> tokens;
  std::vector<float> factors;
  std::vector<Exchange::Origin> origins;

  // One wave of them.
  std::vector<Block> blocks;
  HeldRows intermediates;
};

class Forward {
 public:
  Forward(Collective& call, Buffers& buffers, const ExpertMap& map, const Experts& experts, const Batch& batch,
          MoeStats& stats)
      : call_(call),
        buffers_(buffers),
        schedule_(buffers.schedule),
        exchange_(call, schedule_),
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
  bool weighs_inputs() const { return experts_.weighting() == Weighting::kInput; }

  void dispatch(int64_t round) {
    RoutingPlan& plan = buffers_.plans[round % 2];
    plan.build(batch_.expert_ids, schedule_.tokens(call_.rank(), round), map_, buffers_.quota,
               weighs_inputs() ? &batch_.expert_weights : nullptr);
    const RowEncoder encoder = experts_.tokens();
    exchange_.send_tokens(round, plan, batch_.x, [&](const std::byte* row, std::byte* scratch) {
      return std::span(encoder.encode(row, scratch), encoder.bytes());
    });
  }

  void run_experts(int64_t round) {
    exchange_.await_tokens();
    group_by_expert(round);
    for (int64_t expert = 0; expert < std::ssize(map_.mine); ++expert)
      stats_.rows_per_expert[map_.mine[expert]] += buffers_.first_row[expert + 1] - buffers_.first_row[expert];
    buffers_.blocks.reserve(experts_.wave_rows());
    for_each_wave(buffers_.first_row, rows_per_wave(), buffers_.blocks, [&](Range rows) { run_wave(round, rows); });
    exchange_.signal_results();
  }

  /// A counting sort of pointers: the tokens stay where they arrived.
  void group_by_expert(int64_t round) {
    std::vector<int64_t>& first_row = buffers_.first_row;
    first_row.assign(map_.mine.size() + 1, 0);
    exchange_.for_each_request(round, [&](const Exchange::Request& request) { ++first_row[request.local_expert + 1]; });
    std::partial_sum(first_row.begin(), first_row.end(), first_row.begin());
    buffers_.next_row = first_row;
    buffers_.tokens.resize(schedule_.most_rows());
    buffers_.factors.resize(schedule_.most_rows());
    buffers_.origins.resize(schedule_.most_rows());
    exchange_.for_each_request(round, [&](const Exchange::Request& request) {
      const int64_t index = buffers_.next_row[request.local_expert]++;
      buffers_.tokens[index] = request.token;
      buffers_.factors[index] = request.factor;
      buffers_.origins[index] = {request.rank, request.result_row};
    });
  }

  int64_t rows_per_wave() const {
    if (call_.group().is_mapped()) return experts_.wave_rows();
    const int64_t share = buffers_.first_row.back() * schedule_.rounds() / kWavesToOverlap;
    return std::min(std::max(share, kLeastWaveBytes / experts_.result_bytes()), experts_.wave_rows());
  }

  /// The GEMM writes its tiles straight into the memory of the token's PE, if that is mapped.
  void run_wave(int64_t round, Range rows) {
    const std::span origins = std::span(buffers_.origins).subspan(rows.first, rows.count);
    exchange_.return_results(round, origins, experts_.wave_rows(), [&](std::span<std::byte* const> results) {
      const Wave wave{buffers_.blocks, std::span(buffers_.tokens).subspan(rows.first, rows.count),
                      std::span(buffers_.factors).subspan(rows.first, rows.count), results};
      experts_.run(wave, buffers_.intermediates, [&] { call_.check_peers(); });
    });
  }

  void combine(int64_t round) {
    constexpr float kOne = 1;
    const ConstTensorView ones(&kOne, batch_.expert_weights.shape(), {0, 0});
    exchange_.combine(round, buffers_.plans[round % 2], batch_.out, weighs_inputs() ? ones : batch_.expert_weights);
  }

  Collective& call_;
  Buffers& buffers_;
  const Schedule& schedule_;
  Exchange exchange_;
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
                        {round_up(experts.tokens().bytes(), kCacheLine), round_up(experts.result_bytes(), kCacheLine)},
                        kBlockRows / 2, experts.weighting());
  buffers.quota.agree(call, batch.expert_ids, map, options.capacity);
  stats.rows_per_expert.assign(map.size(), 0);
  stats.rounds = buffers.schedule.rounds();
  if (stats.rounds > 0) Forward(call, buffers, map, experts, batch, stats).run();
  stats.dropped_slots = buffers.quota.refused();
}

}  // namespace symfuse::detail
