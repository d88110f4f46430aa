#include "ops/moe/forward.h"

#include <algorithm>
#include <array>

#include "ops/moe/quota.h"
#include "ops/moe/rounds.h"
#include "ops/moe/tokens.h"
#include "ops/moe/waves.h"

namespace symfuse::detail {
namespace {

/// Over a network a call's results leave in about this many waves, so that little remains to be sent after the last.
constexpr int64_t kWavesToOverlap = 16;
constexpr int64_t kLeastWaveBytes = 256 * kKiB;

/// What all layers of a team reuse from call to call.
struct Buffers {
  struct Round {
    TokenPool pool;
    RoutingPlan plan;
  };

  Schedule schedule;
  Quota quota;
  std::array<Round, 2> rounds;  ///< For each of the pipeline's buffers.
  RoutingPlan spare_plan;
  Waves waves;
  Pages intermediates;  ///< Of one wave.
  std::vector<const std::byte*> intermediate_rows;
};

/// One call. With whole experts a group is one PE, and with all experts sliced there is one group. Either way, the
/// steps that would involve no one else do nothing.
class Forward {
 public:
  Forward(Collective& call, Buffers& buffers, const Rounds& rounds, const ExpertMap& map, const Experts& experts,
          const Batch& batch, MoeStats& stats)
      : call_(call), buffers_(buffers), rounds_(rounds), map_(map), experts_(experts), batch_(batch), stats_(stats) {}

  void run() {
    const auto send = [&](int64_t round) {
      pool_tokens(round);  // Within the group.
      dispatch(round);     // To the groups that hold their experts.
    };
    const auto answer = [&](int64_t round) {
      run_experts(round);  // Finished rows go straight back.
      combine(round);      // The weighted sum of this PE's columns, in slot order.
      deliver(round);      // To the PE that brought the token, or to all.
    };
    reserve();
    schedule_.pipeline().run(schedule_.rounds(), send, answer);
  }

 private:
  Buffers::Round& state(int64_t round) const { return buffers_.rounds[schedule_.pipeline().buffer_of(round)]; }
  bool weighs_inputs() const { return config_.weighting == Weighting::kInput; }

  void reserve() {
    const Schedule::Bounds& bounds = schedule_.bounds();
    for (Buffers::Round& round : std::span(buffers_.rounds).first(call_.group().is_mapped() ? 1 : 2)) {
      round.pool.reserve(bounds.tokens, SliceExchange::pools_tokens(batches_) ? bounds.slots : 0);
      round.plan.reserve(bounds.tokens, bounds.slots);
    }
    buffers_.intermediates.reserve(wave_rows_ * rounds_.intermediate_bytes(), "the experts' intermediate rows");
    buffers_.intermediate_rows.reserve(wave_rows_);
  }

  void pool_tokens(int64_t round) {
    TokenPool& pool = state(round).pool;
    if (!SliceExchange::pools_tokens(batches_))
      return pool.take_own(call_, batch_, batches_.tokens(call_.rank(), round), encoder_);
    pool.take_from_group(slices_, round, batch_, batches_.of_group(map_.group).slots, encoder_);
  }

  void build_plan(RoutingPlan& plan, int64_t round, int source) const {
    const TokenPool& pool = state(round).pool;
    plan.build(pool.ids(), batches_.home(source, round), map_, source, config_.weighting, pool.weights());
  }

  void dispatch(int64_t round) {
    Buffers::Round& own = state(round);
    build_plan(own.plan, round, map_.group);
    if (batches_.are_same()) return;
    exchange_.send_tokens(
        round, own.plan, [&](int64_t token) { return own.pool.token(token); }, encoder_.bytes());
  }

  /// A PE that has everyone's tokens makes their plans itself.
  void list_requests(int64_t round) {
    const Buffers::Round& own = state(round);
    const auto token_at = [&](int64_t token) { return own.pool.token(token); };
    const auto add = [&](const Exchange::Request& request) { waves_.add(request); };
    waves_.clear(schedule_.bounds().rows);
    if (!batches_.are_same()) {
      exchange_.await_tokens();
      return exchange_.for_each_request(round, own.plan, token_at, add);
    }
    for (int source = 0; source < map_.groups && schedule_.is_source(source); ++source) {
      if (source != map_.group) build_plan(buffers_.spare_plan, round, source);
      exchange_.for_each_request_in(source == map_.group ? own.plan : buffers_.spare_plan, token_at, add);
    }
  }

  void run_experts(int64_t round) {
    list_requests(round);
    waves_.sort(std::ssize(map_.mine), encoder_);
    for (int64_t expert = 0; expert < std::ssize(map_.mine) && map_.member == 0; ++expert)
      stats_.rows_per_expert[map_.mine[expert]] += waves_.rows_of(expert);
    waves_.cut(wanted_wave_rows(), wave_rows_);

    // A PE without tokens may leave as soon as it has done its part for those that have some.
    const auto is_unfinished = [&](int rank) {
      return batches_.of_rank(rank).tokens > 0 || exchange_.awaits(rank, round) || slices_.awaits(rank);
    };
    const auto poll = [&] { call_.check_peers(is_unfinished); };
    const Pipeline pipeline = map_.group_size > 1 ? Rounds::kSlicedWaves : Pipeline{};
    pipeline.run(
        waves_.size(), [&](int64_t wave) { activate(wave, poll); },
        [&](int64_t wave) { project_down(round, wave, poll); });
    waves_before_ += waves_.size();
    if (!batches_.are_same()) exchange_.hand_back_requests(round);
    exchange_.signal_results();
  }

  int64_t wanted_wave_rows() const {
    if (call_.group().is_mapped()) return wave_rows_;
    return std::max(waves_.rows() * schedule_.rounds() / kWavesToOverlap,
                    kLeastWaveBytes / schedule_.terms().result_bytes);
  }

  std::byte* intermediate_row(int64_t row) const {
    return buffers_.intermediates.data() + row * rounds_.intermediate_bytes();
  }

  void activate(int64_t index, FunctionRef<void()> poll) {
    const Waves::Wave wave = waves_[index];
    const auto run = [&](FunctionRef<std::byte*(int64_t)> place) {
      stats_.weight_bytes_read += experts_.activate({wave.blocks, wave.tokens, place, poll, call_.tracer()});
    };
    if (map_.group_size == 1) return run([&](int64_t row) { return intermediate_row(row); });
    const Lanes lanes = rounds_.intermediates(workspace_, waves_before_ + index);
    run([&](int64_t row) { return lanes.own_row(row); });
    group_.for_each_other([&](int member) { lanes.offer(member, {0, std::ssize(wave.origins)}); });
  }

  /// The product writes its tiles straight into the memory of the token's PE, if that is mapped.
  void project_down(int64_t round, int64_t index, FunctionRef<void()> poll) {
    const Waves::Wave wave = waves_[index];
    const RowEncoder encoder = experts_.intermediates();
    const auto count = std::ssize(wave.origins);
    if (map_.group_size > 1) {
      group_.await(Channel::kSent);
      const TensorView whole(intermediate_row(0), DType::kUInt8, {count, encoder.bytes()},
                             {rounds_.intermediate_bytes(), 1});
      const auto slice = [&](int member) { return encoder.bytes_of(map_.slice(config_.intermediate_size, member)); };
      rounds_.intermediates(workspace_, waves_before_ + index).join(whole, {0, map_.group_size}, slice, 0);
    }
    std::vector<const std::byte*>& rows = buffers_.intermediate_rows;
    rows.resize(count);
    for (int64_t row = 0; row < count; ++row) rows[row] = intermediate_row(row);
    exchange_.return_results(round, wave.origins, wave_rows_, [&](std::span<std::byte* const> results) {
      const auto place = [&](int64_t row) { return results[row]; };
      stats_.weight_bytes_read +=
          experts_.project_down({wave.blocks, {rows, encoder.type()}, place, poll, call_.tracer()});
    });
  }

  void combine(int64_t round) {
    constexpr float kOne = 1;
    const auto& [pool, plan] = state(round);
    const ConstTensorView weights = rows_of(pool.weights(), plan.tokens());
    const ConstTensorView ones(&kOne, weights.shape(), {0, 0});
    const TensorView sums =
        SliceExchange::joins_outputs(batches_)
            ? slices_.outputs(round).own_rows(config_.dtype, plan.tokens().count, map_.slice(config_.hidden_size).count)
            : rows_of(batch_.out, batches_.tokens(call_.rank(), round));
    exchange_.combine(round, plan, experts_.result_type(), sums, weighs_inputs() ? ones : weights);
  }

  void deliver(int64_t round) {
    if (!SliceExchange::joins_outputs(batches_)) return;
    slices_.offer_outputs(round);
    slices_.await_outputs();
    slices_.join_outputs(round, batch_.out, 0, map_.turn);
  }

  Collective& call_;
  Buffers& buffers_;
  const Rounds& rounds_;
  const ExpertMap& map_;
  const Experts& experts_;
  const Batch& batch_;
  MoeStats& stats_;

  const MoeConfig& config_ = experts_.config();
  const RowEncoder encoder_ = experts_.tokens();
  const Schedule& schedule_ = buffers_.schedule;
  const Batches& batches_ = schedule_.batches();
  Waves& waves_ = buffers_.waves;
  const int64_t wave_rows_ = rounds_.wave_rows();
  const Circle group_ = Circle::group(call_, map_.group_size);
  const Address workspace_ = rounds_.workspace();
  Exchange exchange_{call_, schedule_, workspace_};
  SliceExchange slices_ = rounds_.slice_exchange(workspace_);
  int64_t waves_before_ = 0;  ///< The waves of all rounds are one pipeline.
};

}  // namespace

void run_forward(Collective& call, const ExpertMap& map, const Experts& experts, const Batch& batch,
                 const MoeOptions& options, MoeStats& stats) {
  auto& buffers = call.state<Buffers>();
  const MoeConfig& config = experts.config();
  buffers.schedule.learn(call, {.num_experts = map.size(),
                                .token_bytes = round_up(experts.tokens().bytes(), kCacheLine),
                                .result_bytes = slice_bytes(config.hidden_size, map.group_size, experts.result_type()),
                                .weighting = config.weighting,
                                .group_size = map.group_size,
                                .same_tokens = options.same_tokens});
  const ConstTensorView ids = buffers.quota.apply(call, batch.expert_ids, map, options);
  stats.dropped_slots = buffers.quota.refused();
  if (buffers.schedule.batches().largest().tokens == 0) return;
  buffers.schedule.ask_for_private_memory(call);
  buffers.spare_plan.reserve(buffers.schedule.bounds().tokens, buffers.schedule.bounds().slots);
  const Rounds rounds(call, buffers.schedule, buffers.spare_plan, map, experts, ids);
  stats.rounds = buffers.schedule.rounds();
  Forward(call, buffers, rounds, map, experts, {batch.out, batch.x, ids, batch.expert_weights}, stats).run();
}

}  // namespace symfuse::detail
