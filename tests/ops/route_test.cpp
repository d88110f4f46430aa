#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "ops/topk_support.h"

namespace symfuse::test::selection {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Routing {
  std::vector<int64_t> ids;
  std::vector<float> weights;
};

Routing route_token(const std::vector<float>& logits, int64_t k, const RouteOptions& options = {}) {
  Routing routing{std::vector<int64_t>(k), std::vector<float>(k)};
  route({routing.ids.data(), {1, k}}, {routing.weights.data(), {1, k}}, {logits.data(), {1, std::ssize(logits)}}, k,
        options);
  return routing;
}

std::vector<double> reference_scores(const Matrix& logits, int64_t token, Scoring scoring) {
  std::vector<double> scores(logits.view().size(1));
  for (int64_t expert = 0; expert < std::ssize(scores); ++expert)
    scores[expert] = std::exp(double{logits.value(token, expert)});
  const double sum = std::accumulate(scores.begin(), scores.end(), 0.0);
  for (double& score : scores) score /= scoring == Scoring::kSoftmax ? sum : 1 + score;
  return scores;
}

/// The best `k` of `candidates`. Clears `clear_cut` if fp32 could rank them otherwise.
std::vector<int64_t> best_of(std::vector<int64_t> candidates, const std::vector<double>& values, int64_t k,
                             bool& clear_cut) {
  std::stable_sort(candidates.begin(), candidates.end(), [&](int64_t a, int64_t b) { return values[a] > values[b]; });
  for (int64_t i = 0; i < k && i + 1 < std::ssize(candidates); ++i) {
    const double gap = values[candidates[i]] - values[candidates[i + 1]];
    if (gap > 0 && gap < 2e-6) clear_cut = false;
  }
  candidates.resize(k);
  return candidates;
}

/// Nothing if the choice hangs on rounding.
std::optional<std::vector<int64_t>> reference_ids(const std::vector<double>& biased, int64_t k,
                                                  const ExpertGroups& groups) {
  const int64_t size = std::ssize(biased) / groups.count;
  std::vector<double> group_scores;
  std::vector<int64_t> all_groups;
  for (int64_t group = 0; group < groups.count; ++group) {
    std::vector<double> members(biased.begin() + group * size, biased.begin() + (group + 1) * size);
    std::sort(members.rbegin(), members.rend());
    group_scores.push_back(groups.score == GroupScore::kMax ? members[0] : members[0] + members[1]);
    all_groups.push_back(group);
  }
  bool clear_cut = true;
  const std::vector<int64_t> kept = best_of(all_groups, group_scores, groups.keep, clear_cut);
  std::vector<int64_t> allowed;
  for (int64_t expert = 0; expert < std::ssize(biased); ++expert) {
    if (std::ranges::count(kept, expert / size) > 0) allowed.push_back(expert);
  }
  const std::vector<int64_t> ids = best_of(allowed, biased, k, clear_cut);
  return clear_cut ? std::optional(ids) : std::nullopt;
}

Matrix random_matrix(DType type, int64_t rows, int64_t cols, float deviation, int64_t seed) {
  Matrix matrix(type, rows, cols, cols + seed % 3, 1);
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  for (int64_t i = 0; i < rows * cols; ++i) matrix.set_value(i / cols, i % cols, normal(random));
  return matrix;
}

/// Half a unit in the last place of `type`, and fp32's rounding of an exponent up to 16 and of the sums.
double tolerance(DType type, double weight) {
  const double rounding = type == DType::kFloat32 ? 0 : type == DType::kFloat16 ? 0x1p-11 : 0x1p-8;
  return weight * (rounding + 32 * 0x1p-24) + (type == DType::kFloat16 ? 0x1p-25 : 0);
}

TEST(Route, AnyGateMatchesAReferenceInFp64) {
  const std::vector<std::optional<Team>> teams = every_team();
  int64_t compared = 0;
  int64_t skipped = 0;
  check_property(400, [&] {
    const int64_t tokens = draw(0, 6);
    const int64_t size = draw(2, 40);
    const int64_t count = draw(1, 9);
    const ExpertGroups groups{count, draw(1, count), draw_from<GroupScore>({GroupScore::kTopTwoSum, GroupScore::kMax})};
    const int64_t k = draw(0, std::min<int64_t>(groups.keep * size, 40));
    const int64_t seed = draw(0, 1 << 30);
    const Matrix logits = random_matrix(draw_from(kFloatTypes), tokens, count * size, 1.5, seed);
    const Matrix bias = random_matrix(draw_from(kFloatTypes), 1, count * size, 0.3, seed + 1);
    const bool has_bias = draw(0, 1) == 1;
    const RouteOptions options{.scoring = draw_from<Scoring>({Scoring::kSoftmax, Scoring::kSigmoid}),
                               .bias = has_bias ? bias.first_row() : ConstTensorView{},
                               .groups = groups,
                               .renormalize = draw(0, 1) == 1,
                               .scale = draw_from<float>({1, 2.5}),
                               .team = draw_from(teams)};
    const Matrix ids(draw_from<DType>({DType::kInt32, DType::kInt64}), tokens, k, k + 1, 1);
    const Matrix weights(draw_from(kFloatTypes), tokens, k, k + 2, 1);
    route(ids.view(), weights.view(), logits.view(), k, options);

    for (int64_t token = 0; token < tokens; ++token) {
      const std::vector<double> scores = reference_scores(logits, token, options.scoring);
      std::vector<double> biased = scores;
      for (int64_t expert = 0; has_bias && expert < count * size; ++expert) biased[expert] += bias.value(0, expert);
      const std::optional<std::vector<int64_t>> expected = reference_ids(biased, k, groups);
      ++(expected ? compared : skipped);
      if (!expected) continue;
      double sum = 0;
      for (const int64_t expert : *expected) sum += scores[expert];
      for (int64_t slot = 0; slot < k; ++slot) {
        RC_ASSERT(static_cast<int64_t>(ids.bits(token, slot)) == (*expected)[slot]);
        const double weight = scores[(*expected)[slot]] / (options.renormalize ? sum : 1) * options.scale;
        RC_ASSERT(std::abs(weights.value(token, slot) - weight) <= tolerance(weights.view().dtype(), weight));
      }
    }
  });
  EXPECT_GT(compared, 10 * skipped);
}

TEST(Route, EveryTeamGivesTheSameBits) {
  const Matrix logits = random_matrix(DType::kFloat32, 200, 252, 4, 1);
  for (const Scoring scoring : {Scoring::kSoftmax, Scoring::kSigmoid}) {
    std::vector<Matrix> ids;
    std::vector<Matrix> weights;
    for (const std::optional<Team>& team : every_team()) {
      route(ids.emplace_back(DType::kInt32, 200, 8).view(), weights.emplace_back(DType::kFloat32, 200, 8).view(),
            logits.view(), 8, {.scoring = scoring, .groups = {6, 3}, .team = team});
      EXPECT_TRUE(ids.back().same_bytes(ids[0]) && weights.back().same_bytes(weights[0])) << describe(team);
    }
  }
}

TEST(Route, TheBiasChoosesButDoesNotWeigh) {
  const float bias[] = {0, 0, 1};
  const Routing routing = route_token({3, 2, 0}, 1, {.scoring = Scoring::kSigmoid, .bias = {bias, {3}}, .scale = 3});
  EXPECT_EQ(routing.ids[0], 2);
  EXPECT_EQ(routing.weights[0], 1.5F);
}

TEST(Route, GroupsAreRankedByTheirBestTwoOrTheirBest) {
  const auto ids = [](GroupScore score) {
    return route_token({5, -5, 1, 2}, 2, {.scoring = Scoring::kSigmoid, .groups = {2, 1, score}}).ids;
  };
  EXPECT_EQ(ids(GroupScore::kTopTwoSum), (std::vector<int64_t>{3, 2}));
  EXPECT_EQ(ids(GroupScore::kMax), (std::vector<int64_t>{0, 1}));
}

TEST(Route, ANegativeBiasNeverLetsADroppedGroupIn) {
  const float bias[] = {-9, -9, -2, -kInfinity};
  EXPECT_EQ(route_token({0, 0, 0, 0}, 2, {.bias = {bias, {4}}, .groups = {2, 1, GroupScore::kMax}}).ids,
            (std::vector<int64_t>{2, 3}));
}

TEST(Route, TiesGoToTheLowerExpertAndGroup) {
  const Routing routing = route_token(std::vector<float>(256, 7), 4, {.groups = {128, 2}});
  EXPECT_EQ(routing.ids, (std::vector<int64_t>{0, 1, 2, 3}));
  EXPECT_EQ(routing.weights, std::vector<float>(4, 1.F / 256));
}

TEST(Route, ExtremeLogitsGiveFiniteWeights) {
  EXPECT_EQ(route_token({-kInfinity, 3e38F, -3e38F, 3e38F}, 4).weights, (std::vector<float>{0.5, 0.5, 0, 0}));
  EXPECT_EQ(route_token({-kInfinity, kInfinity, 200, -200}, 4, {.scoring = Scoring::kSigmoid}).weights,
            (std::vector<float>{1, 1, 0, 0}));
  EXPECT_EQ(route_token({-200, -300}, 2, {.scoring = Scoring::kSigmoid, .renormalize = true}).weights,
            (std::vector<float>{0, 0}));
}

TEST(Route, ANanLogitShowsInTheWeightsAndLeavesTheIdsValid) {
  const Routing softmax = route_token({1, 2, kNan, 3}, 2);
  EXPECT_EQ(softmax.ids, (std::vector<int64_t>{0, 1}));
  EXPECT_TRUE(std::isnan(softmax.weights[0]));
  const Routing sigmoid = route_token({1, 2, -3, kNan}, 2, {.scoring = Scoring::kSigmoid, .groups = {2, 1}});
  EXPECT_EQ(sigmoid.ids, (std::vector<int64_t>{3, 2}));
  EXPECT_TRUE(std::isnan(sigmoid.weights[0]));
}

TEST(Route, TakesTheMostExperts) {
  std::vector<float> logits(32768);
  logits[32767] = 2;
  logits[9] = 1;
  for (const std::optional<Team>& team : every_team()) {
    EXPECT_EQ(route_token(logits, 3, {.groups = {1024, 2}, .team = team}).ids, (std::vector<int64_t>{32767, 9, 0}));
  }
}

TEST(Route, FeedsAnMoeLayer) {
  // Each expert maps 1 to silu(32) * 1 * down = 32 down.
  const float gate_up[] = {32, 1, 32, 1, 32, 1};
  const float down[] = {1, 10, 100};
  const Team team = init({.pes = 1, .threads = 1, .bind = false});
  MoeLayer layer(team, {.num_experts = 3, .hidden_size = 1, .intermediate_size = 1, .dtype = DType::kFloat32},
                 {.gate_up = {.data = {gate_up, {3, 2, 1}}}, .down = {.data = {down, {3, 1, 1}}}});
  const Routing routing = route_token({4, 0, 4}, 2, {.renormalize = true, .team = team});
  const float x = 1;
  float out = 0;
  layer.forward({&out, {1, 1}}, {&x, {1, 1}}, {routing.ids.data(), {1, 2}}, {routing.weights.data(), {1, 2}});
  EXPECT_FLOAT_EQ(out, 32 * (1 + 100) / 2.F);
}

TEST(RouteErrors, NameTheOperatorAndTheValue) {
  const auto error = [](int64_t experts, int64_t k, const RouteOptions& options = {}) {
    return refusal([&] { route_token(std::vector<float>(experts), k, options); });
  };
  const float bias[8] = {};
  EXPECT_EQ(error(8, 9), "route: k is 9, expected 0 to 8, the number of experts");
  EXPECT_EQ(error(0, 0), "route: logits has 0 experts, expected 1 to 32768");
  EXPECT_EQ(error(32769, 1), "route: logits has 32769 experts, expected 1 to 32768");
  EXPECT_EQ(error(8, 2, {.scoring = static_cast<Scoring>(5)}), "route: 5 is not a scoring function");
  EXPECT_EQ(error(8, 2, {.bias = {bias, {7}}}), "route: bias has shape [7], expected [8]");
  EXPECT_EQ(error(8, 2, {.bias = {bias, DType::kInt32, {8}}}), "route: bias is int32, expected fp32, fp16 or bf16");
  EXPECT_EQ(error(8, 2, {.groups = {3, 1}}), "route: groups.count is 3, expected a divisor of the 8 experts");
  EXPECT_EQ(error(8, 2, {.groups = {0, 0}}), "route: groups.count is 0, expected a divisor of the 8 experts");
  EXPECT_EQ(error(8, 2, {.groups = {4, 5}}), "route: groups.keep is 5, expected 1 to 4");
  EXPECT_EQ(error(8, 3, {.groups = {4, 1}}), "route: k is 3, but the groups that a token keeps have only 2 experts");
  EXPECT_EQ(error(8, 2, {.groups = {8, 4}}), "route: a group has 1 expert, so it cannot be ranked by its best two");
  EXPECT_EQ(error(8, 2, {.scale = kInfinity}), "route: scale is inf, expected a finite number");
}

TEST(RouteErrors, RefuseBadViews) {
  const float x[8] = {};
  int i[2];
  float w[2];
  const auto error = [](const TensorView& ids, const TensorView& weights, const ConstTensorView& logits) {
    return refusal([&] { route(ids, weights, logits, 2); });
  };
  EXPECT_EQ(error({i, DType::kUInt32, {1, 2}}, {w, {1, 2}}, {x, {1, 8}}),
            "route: expert_ids is uint32, expected int32 or int64");
  EXPECT_EQ(error({i, {1, 2}}, {w, {2, 1}}, {x, {1, 8}}), "route: expert_weights has shape [2, 1], expected [1, 2]");
  EXPECT_EQ(error({i, {1, 2}}, {w, {1, 2}}, {x, {1, 4}, {8, 2}}),
            "route: logits has a stride of 2 along its rows, which must be contiguous");
}

}  // namespace
}  // namespace symfuse::test::selection
