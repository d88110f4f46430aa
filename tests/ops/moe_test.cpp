#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <thread>

#include "ops/moe_model.h"
#include "support/jobs.h"
#include "support/properties.h"

namespace symfuse::test {
namespace {

constexpr DType kTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

/// Float sums differ from fp64's by far less than this; what counts is the odd value that then rounds the other way.
double tolerance(DType type) { return type == DType::kFloat32 ? 2e-5 : type == DType::kFloat16 ? 5e-4 : 4e-3; }

void expect_right(const Model& model, const Values& got, const Tokens& tokens) {
  const double limit = model.gate_up.type() == DType::kInt8 ? 0 : tolerance(model.config.dtype);
  EXPECT_LE(relative_error(got, model.reference(tokens)), limit)
      << name_of(model.gate_up.type()) << " weights, " << name_of(model.config.dtype) << ", "
      << model.config.hidden_size << " x " << model.config.intermediate_size;
}

TEST(Moe, MatchesTheDefinitionInEveryTypeOnEveryInstructionSet) {
  for (const std::string& isa : machine_info().isas) {
    for (const DType type : kTypes) {
      for (const bool int8 : {false, true}) {
        for (const auto& [hidden, intermediate] : {std::pair{1, 176}, {129, 33}, {2880, 1}, {40, 600}}) {
          const Model model({3, hidden, intermediate, type}, int8);
          const Tokens tokens = model.tokens(9, 3);
          expect_right(model, model.run(tokens, {.tokens = {5, 4}, .options = {.isa = isa}}), tokens);
        }
      }
    }
  }
}

TEST(Moe, BitsDependOnTheTokenAndTheWeightsAlone) {
  check_property(120, [] {
    const DType type = kTypes[draw(0, 2)];
    const Model model({draw(1, 9), draw(1, 150), draw(1, 70), type}, draw(0, 1) == 1, draw(0, 999));
    Spread spread;
    spread.tokens.resize(draw_from<int>({1, 2, 3, 8}));
    for (int64_t& count : spread.tokens) count = draw(0, draw_from<int>({0, 1, 7, 90}));
    std::vector<int> owners(model.config.num_experts);
    for (int& owner : owners) owner = draw<int>(0, static_cast<int>(spread.tokens.size()) - 1);
    spread.placement = Placement::from_owners(owners);
    spread.options = {.threads = draw<int>(1, 3),
                      .transport = draw_from<std::string>({"shm", "delayed"}),
                      .workspace_bytes = draw_from<int64_t>({20000, 100000, 1 << 26})};
    const Tokens tokens =
        model.tokens(std::accumulate(spread.tokens.begin(), spread.tokens.end(), int64_t{0}), draw(0, 6));
    RC_ASSERT(relative_error(model.run(tokens, spread), model.run(tokens)) == 0);
  });
}

TEST(Moe, AnyPlacementGivesTheBitsOfOnePe) {
  const Model model({3, 33, 17, DType::kBFloat16}, false);
  const Tokens tokens = model.tokens(3, 4);
  for (const Placement& placement :
       {Placement(), Placement::from_owners({1, 0, 1}), Placement::from_owners({1, 1, 1})}) {
    EXPECT_EQ(model.run(tokens, {{2, 1}, placement}).bytes(), model.run(tokens).bytes());
    EXPECT_EQ(model.run(tokens.slice(0, 1), {{0, 1}, placement}).bytes(), model.run(tokens).take({0}).bytes());
  }
  EXPECT_THAT(Placement().owners(5, 3), testing::ElementsAre(0, 0, 1, 1, 2));
}

TEST(Moe, SlotsAddInOrderWhereverTheTokenIs) {
  Model model({3, 4, 4, DType::kFloat32}, false);
  model.gate_up = model.gate_up.take({0, 0, 0});
  model.down = model.down.take({0, 0, 0});
  Tokens token = model.tokens(1, 3);
  token.ids = {0, 2, 1};
  token.weights.fill(0);
  token.weights.set(2, 1);
  const Values once = model.run(token);
  token.weights.set(0, 1e8);
  token.weights.set(1, -1e8);  // In any order but this one, the third term is lost.
  EXPECT_EQ(model.run(token, {{1, 0}}).bytes(), once.bytes());
  EXPECT_EQ(model.run(token, {{0, 1}}).bytes(), once.bytes());
  EXPECT_NE(once[0], 0);
}

TEST(Moe, NoTokensWorkWithNullPointers) {
  const Model model({2, 8, 8, DType::kFloat16}, true);
  const Tokens token = model.tokens(1, 4);
  run_threads(2, [&](Team& world) {
    MoeLayer layer = model.layer(world);
    const auto nothing = [&] {
      return layer.forward({nullptr, DType::kFloat16, {0, 8}}, {nullptr, DType::kFloat16, {0, 8}},
                           {nullptr, DType::kInt32, {0, 4}}, {nullptr, DType::kFloat32, {0, 4}});
    };
    world.pe() == 0 ? expect_right(model, forward(layer, token), token) : void(nothing());
    EXPECT_THAT(nothing().rows_per_expert, testing::ElementsAre(0, 0));
  });
}

TEST(Moe, EmptySlotsAddNothingEvenAfterNaN) {
  const Model model({2, 20, 8, DType::kBFloat16}, false);
  Tokens tokens = model.tokens(2, 2);
  tokens.ids = {0, -1, -1, -1};
  for (const int slot : {1, 2, 3}) tokens.weights.set(slot, slot == 2 ? INFINITY : NAN);
  Tokens poison = model.tokens(2, 2);
  poison.ids = {0, 1, 1, 0};
  poison.x.fill(NAN);
  run_threads(2, [&](Team& world) {
    MoeLayer layer = model.layer(world);
    EXPECT_TRUE(std::isnan(forward(layer, poison)[39]));
    const Values out = forward(layer, tokens);
    expect_right(model, out, tokens);
    EXPECT_THAT(out.take({1}).bytes(), testing::Each(std::byte{0}));
  });
}

TEST(Moe, NaNOrInfinitySpoilsOnlyItsOwnToken) {
  for (const bool int8 : {false, true}) {
    for (const float poison : {NAN, INFINITY}) {
      const Model model({2, 21, 9, DType::kFloat16}, int8);
      Tokens tokens = model.tokens(5, 2);
      for (std::size_t i = 0; i < tokens.ids.size(); ++i) tokens.ids[i] = static_cast<int64_t>(i % 2);
      const Values clean = model.run(tokens);
      tokens.x.set(2 * 21 + 20, poison);
      const Values out = model.run(tokens, {{3, 2}});
      EXPECT_EQ(out.take({0, 1, 3, 4}).bytes(), clean.take({0, 1, 3, 4}).bytes());
      EXPECT_FALSE(std::isfinite(out.take({2})[0]));
    }
  }
}

TEST(Moe, Int8IsExactAtTheExtremes) {
  Model model({2, 1030, 70, DType::kBFloat16}, true);
  model.gate_up.fill(-128);
  model.down.fill(-128);
  Tokens tokens = model.tokens(8, 2);
  for (const float value : {3.F, -3.F}) {
    tokens.x.fill(value);
    expect_right(model, model.run(tokens, {{4, 4}}), tokens);
  }
}

TEST(Moe, SkewTakesMoreRoundsAndDropsNothing) {
  const Model model({4, 64, 16, DType::kFloat16}, true);
  Tokens tokens = model.tokens(500, 3);
  std::fill(tokens.ids.begin(), tokens.ids.end(), 3);
  for (const int64_t workspace : {4096, 1 << 26}) {
    const auto body = [&](Team& world) {
      MoeLayer layer = model.layer(world);
      Values out = tokens.x;  // In place.
      const MoeStats& stats = layer.forward(out.view(), out.view(), tokens.id_view(), tokens.weights.view());
      expect_right(model, out, tokens);
      EXPECT_THAT(stats.rows_per_expert, testing::ElementsAre(0, 0, 0, world.pe() == 2 ? 1500 : 0));
      EXPECT_EQ(stats.dropped_slots, 0);
      EXPECT_EQ(stats.rounds > 100, workspace == 4096);
    };
    run_threads(3, body, {.workspace_bytes = workspace});
  }
}

TEST(Moe, ACapacityServesSlotsByExpertSourceTokenAndSlot) {
  const Model model({4, 12, 6, DType::kFloat16}, true);
  const Tokens tokens = model.tokens(20, 4);
  for (const int64_t capacity : {1, 9, 23, 1000}) {
    Tokens served = tokens;
    int64_t room[] = {capacity, capacity};
    int64_t dropped[] = {0, 0};
    for (int64_t expert = 0; expert < 4; ++expert) {
      for (std::size_t slot = 0; slot < served.ids.size(); ++slot) {
        if (served.ids[slot] != expert || room[expert / 2]-- > 0) continue;
        served.ids[slot] = -1;
        ++dropped[slot / 40];
      }
    }
    const auto body = [&](Team& world) {
      MoeLayer layer = model.layer(world);
      Tokens mine = tokens.slice(int64_t{10} * world.pe(), 10);
      const MoeStats& stats =
          layer.forward(mine.x.view(), mine.x.view(), mine.id_view(), mine.weights.view(), {capacity});
      expect_right(model, mine.x, served.slice(int64_t{10} * world.pe(), 10));
      EXPECT_EQ(stats.dropped_slots, dropped[world.pe()]);
    };
    run_threads(2, body, {.workspace_bytes = 3000});
  }
}

TEST(Moe, QuantizingWhilePackingEqualsQuantizingBefore) {
  for (const DType type : kTypes) {
    Model floats({2, 70, 21, type}, false);
    floats.config.dtype = DType::kBFloat16;
    floats.config.quantize = Quantization::kInt8;
    for (int64_t k = 0; k < 70; ++k) floats.gate_up.set(k, 0);
    Model integers(floats.config, true);
    const auto quantize = [](const Values& from, Values& to, Values& scales) {
      const int64_t depth = from.size(2);
      for (int64_t column = 0; column < scales.count(); ++column) {
        float largest = 0;
        for (int64_t k = 0; k < depth; ++k) largest = std::max(largest, std::abs(from[column * depth + k]));
        scales.set(column, largest == 0 ? 1 : largest / 127);
        for (int64_t k = column * depth; k < (column + 1) * depth; ++k)
          to.set(k, std::nearbyint(from[k] / scales[column]));
      }
    };
    quantize(floats.gate_up, integers.gate_up, integers.gate_up_scales);
    quantize(floats.down, integers.down, integers.down_scales);
    const Tokens tokens = integers.tokens(6, 2);
    expect_right(integers, floats.run(tokens, {{2, 4}}), tokens);

    const Values stored[] = {floats.gate_up.transposed(), floats.down.transposed()};
    MoeLayer layer(init({.pes = 1}), floats.config, {{stored[0].view().transposed()}, {stored[1].view().transposed()}});
    expect_right(integers, forward(layer, tokens), tokens);
  }
}

TEST(Moe, TakesStridedViewsInt32IdsAndHalfWeights) {
  const Model model({3, 10, 5, DType::kFloat32}, true);
  Tokens tokens = model.tokens(4, 2);
  Values weights(DType::kBFloat16, {2, 4});
  std::vector<std::int32_t> ids(8);
  Values wide(DType::kFloat32, {4, 25});
  for (int64_t i = 0; i < 8; ++i) {
    weights.set(i % 2 * 4 + i / 2, tokens.weights[i]);
    tokens.weights.set(i, weights[i % 2 * 4 + i / 2]);
    ids[7 - i] = static_cast<std::int32_t>(tokens.ids[i]);
  }
  for (int64_t i = 0; i < 40; ++i) wide.set(i / 10 * 25 + i % 10, tokens.x[i]);
  model.layer(init({.pes = 1}))
      .forward({wide.at(12), DType::kFloat32, {4, 10}, {25, 1}}, {wide.at(0), DType::kFloat32, {4, 10}, {25, 1}},
               {&ids[7], {4, 2}, {-2, -1}}, weights.view().transposed());
  const Values want = model.reference(tokens);
  for (int64_t i = 0; i < 40; ++i) EXPECT_EQ(wide[i / 10 * 25 + 12 + i % 10], want[i]);
  EXPECT_EQ(wide[11] + wide[22], 0);
}

SYMFUSE_ON_EACH_TRANSPORT(MoeProtocol);

TEST_P(MoeProtocol, BackToBackCallsOfTwoLayersAreAllRight) {
  const std::vector<Model> models = {Model({4, 16, 8, DType::kFloat16}, true),
                                     Model({3, 40, 4, DType::kFloat32}, true)};
  std::vector<std::pair<Tokens, Values>> cases;
  for (int i = 0; i < 26; ++i) {
    const Tokens tokens = models[i % 2].tokens(i / 2, 2, i);
    cases.emplace_back(tokens, models[i % 2].reference(tokens));
  }
  const int calls = (std::string(GetParam()) == "shm" ? 100000 : 2000) / kSlowdown;
  const auto body = [&](Team& world) {
    MoeLayer layers[] = {models[0].layer(world), models[1].layer(world)};
    std::mt19937 random(world.pe());
    for (int call = 0; call < calls; ++call) {
      if (random() % 500 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 600));
      const auto& [tokens, want] = cases[random() % 13 * 2 + call % 2];
      if (relative_error(forward(layers[call % 2], tokens), want) != 0) throw std::runtime_error("a wrong result");
    }
  };
  EXPECT_NO_THROW(run(3, body, {.workspace_bytes = 6000}));
}

TEST_P(MoeProtocol, SubteamsRunTheirOwnLayersAtOnce) {
  const Model model({4, 300, 150, DType::kBFloat16}, true);
  const auto body = [&](Team& world) {
    MoeLayer layer = model.layer(*world.split(world.pe() % 2, -world.pe()));
    const Tokens tokens = model.tokens(6, 2, world.pe());
    expect_right(model, forward(layer, tokens), tokens);
  };
  run(4, body, {.threads = 2});
}

}  // namespace
}  // namespace symfuse::test
