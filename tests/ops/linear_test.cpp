#include <atomic>
#include <csignal>
#include <thread>

#include "ops/moe_model.h"
#include "support/spread.h"

namespace symfuse::test {
namespace {

using testing::ElementsAre;

Values output_of(const Linear& layer, const Values& x, DType type, const LinearOptions& options = {}) {
  Values out(type, {x.size(0), layer.shape()[0]});
  out.fill(NAN);
  layer.forward(out.view(), x.view(), options);
  return out;
}

TEST(Linear, MatchesTheDefinitionInEveryFormat) {
  run_threads(3, [&](Team& world) {
    std::mt19937_64 common(9);
    std::mt19937_64 own(world.pe());
    for (const Scheme& scheme : all_schemes()) {
      const RandomWeight weight(scheme, {1, 131, scheme.inputs_from(70)}, common, true);
      const Values x = Values::random(DType::kFloat32, {int64_t{4} * world.pe(), weight.values().size(2)}, own);
      Values want(DType::kFloat32, {x.size(0), 131});
      for (int64_t i = 0; i < want.count(); ++i) {
        const auto* row = reinterpret_cast<const float*>(x.at(i / 131 * x.size(1)));
        want.set(i, static_cast<float>(weight.times(0, i % 131, {row, row + x.size(1)})));
      }
      EXPECT_LT(relative_error(output_of(Linear(world, weight.matrix(0)), x, DType::kFloat32), want), 2e-6) << scheme;
    }
  });
}

TEST(Linear, OnATeamOfOneIsTheLocalMatmul) {
  const Team world = init({.pes = 1});
  std::mt19937_64 random(2);
  const Values weight = Values::random(DType::kBFloat16, {70, 300}, random);
  const Values x = Values::random(DType::kBFloat16, {200, 300}, random);
  Values want(DType::kBFloat16, {200, 70});
  matmul_all_reduce(world, want.view(), x.view(), weight.view().transposed());
  EXPECT_EQ(output_of(Linear(world, {weight.view()}), x, DType::kBFloat16).bytes(), want.bytes());
}

TEST(Linear, InTheNarrowArithmeticInt8QuantizesEachRowOfX) {
  const std::vector<std::int8_t> weight = {1, 2, 3, -4};
  const std::vector<float> scales = {2, 0.5};
  const std::vector<float> x = {254, 3, -0.5F, 127};  // Scales of 2 and 1. Halves round to even.
  std::vector<float> out(4);
  Linear(init({.pes = 1}), {{weight.data(), {2, 2}}, scales}, {.arithmetic = Arithmetic::kNarrow})
      .forward({out.data(), {2, 2}}, {x.data(), {2, 2}});
  EXPECT_THAT(out, ElementsAre((127 + 2 * 2) * 2 * 2, (3 * 127 - 4 * 2) * 0.5 * 2, 2 * 127 * 2, -4 * 127 * 0.5));
}

SYMFUSE_ON_EACH_TRANSPORT(SlicedLinear);

TEST_P(SlicedLinear, LayersTogetherOnAnyTeamGiveTheBitsOfEachAlone) {
  check_property(90, [] {
    std::mt19937_64 random(draw(0, 999));
    std::vector<Scheme> schemes(draw(1, 3));
    int64_t inputs = draw(1, 300);
    for (Scheme& scheme : schemes) scheme = draw(0, 3) == 0 ? Scheme{"f16"} : draw_from(all_schemes());
    for (const Scheme& scheme : schemes) inputs = scheme.inputs_from(inputs);
    std::vector<RandomWeight> weights;
    weights.reserve(schemes.size());
    for (const Scheme& scheme : schemes) weights.emplace_back(scheme, Dims{1, draw(1, 400), inputs}, random, true);
    const LinearConfig config{draw_from<Quantization>({Quantization::kNone, Quantization::kInt8}), draw(0, 1) == 1,
                              static_cast<Arithmetic>(draw(0, 1))};
    const Sources sources = draw_sources(draw<int>(1, 8));
    const Values x = Values::random(static_cast<DType>(draw(0, 2)), {sources.total(), inputs}, random);
    const auto type = static_cast<DType>(draw(0, 2));
    std::vector<Values> want;
    want.reserve(weights.size());
    for (const RandomWeight& weight : weights)
      want.push_back(output_of(Linear(init({.pes = 1, .threads = 1}), weight.matrix(0), config), x, type));

    std::atomic<int> wrong = 0;
    const auto body = [&](Team& world) {
      const Values mine = x.take(sources.rows(world.pe()));
      std::vector<Linear> layers;
      std::vector<Values> outs;
      for (const RandomWeight& weight : weights) {
        LinearConfig own = config;
        Weight matrix = weight.matrix(0);
        if (matrix.group_outputs == 0 && world.pe() % 2 == 1) {
          own.outputs = matrix.data.size(0);
          matrix = only_rows(matrix, local_rows(world, matrix.data.size(0), Placement::sliced()));
        }
        outs.emplace_back(type, Dims{mine.size(0), layers.emplace_back(world, matrix, own).shape()[0]});
      }
      std::vector<LinearOutput> outputs;
      outputs.reserve(layers.size());
      for (std::size_t i = 0; i < layers.size(); ++i) outputs.push_back({layers[i], outs[i].view()});
      Linear::forward_together(outputs, mine.view(), {sources.same});
      for (std::size_t i = 0; i < layers.size(); ++i)
        wrong += outs[i].bytes() != want[i].take(sources.rows(world.pe())).bytes() ? 1 : 0;
    };
    run(sources.pes(), body, draw_options(sources.pes()));
    RC_ASSERT(wrong.load() == 0);
  });
}

TEST_P(SlicedLinear, BackToBackCallsOfManyRoundsAreAllRight) {
  std::mt19937_64 random(3);
  const Values weight = Values::random(DType::kFloat16, {150, 20}, random);
  const Linear alone(init({.pes = 1}), {weight.view()});
  std::vector<std::pair<Values, Values>> cases;
  for (const int count : {0, 0, 1, 3, 40, 400}) {
    const Values x = Values::random(DType::kFloat16, {count, 20}, random);
    cases.emplace_back(x, output_of(alone, x, DType::kFloat16));
  }
  const int calls = (std::string(GetParam()) == "shm" ? 2000 : 200) / kSlowdown;
  const auto body = [&](Team& world) {
    const Linear layer(world, {weight.view()});
    std::mt19937 own(world.pe() + 1);
    std::mt19937 common(0);
    for (int call = 0; call < calls; ++call) {
      if (own() % 50 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 600));
      const bool same = common() % 3 == 0;
      const auto& [x, want] = cases[(same ? common() : own()) % cases.size()];
      if (output_of(layer, x, DType::kFloat16, {same}).bytes() != want.bytes())
        throw std::runtime_error("a wrong result");
    }
  };
  EXPECT_NO_THROW(run(3, body, {.workspace_bytes = 60000}));
}

TEST(Linear, InputAndOutputsMayBeColumnsOfOneArray) {
  std::mt19937_64 random(4);
  const Values weight = Values::random(DType::kFloat32, {70, 10}, random);
  const Values x = Values::random(DType::kFloat32, {3, 10}, random);
  run_threads(2, [&](Team& world) {
    const Linear layer(world, {weight.view()});
    Values all(DType::kFloat32, {3, 150});
    const auto columns = [&](int64_t first, int64_t count) {
      return TensorView(all.at(first), DType::kFloat32, {3, count}, {150, 1});
    };
    for (int64_t i = 0; i < 30; ++i) all.set(i / 10 * 150 + 70 + i % 10, x[i]);
    Linear::forward_together({{layer, columns(0, 70)}, {layer, columns(80, 70)}}, columns(70, 10));
    const Values want = output_of(layer, x, DType::kFloat32);
    for (int64_t i = 0; i < 210; ++i) {
      EXPECT_EQ(all[i / 70 * 150 + i % 70], want[i]);
      EXPECT_EQ(all[i / 70 * 150 + 80 + i % 70], want[i]);
    }
    expect_error([&] { layer.forward(columns(1, 70), columns(70, 10)); }, ErrorCode::kInvalidArgument, 0,
                 {"out and x share memory"});
    const auto overlapping = [&] {
      Linear::forward_together({{layer, columns(0, 70)}, {layer, columns(69, 70)}}, x.view());
    };
    expect_error(overlapping, ErrorCode::kInvalidArgument, 0, {"another layer's out"});
  });
}

TEST(LinearErrors, BadInputOnOnePeIsAnErrorOnAll) {
  const Values weight(DType::kFloat16, {100, 8});
  run_job(2, [&](Team& world) {
    const bool second = world.pe() == 1;
    const Linear layers[] = {{world, {weight.view()}}, {world, {weight.view()}}};
    const Linear foreign(init({.pes = 1}), {weight.view()});
    const Linear& layer = layers[0];
    Values x(DType::kFloat16, {2, 8});
    Values outs[] = {{DType::kFloat16, {2, 100}}, {DType::kFloat16, {2, 100}}};
    const auto refused = [&](const std::function<void()>& call, const std::string& phrase,
                             ErrorCode code = ErrorCode::kInvalidArgument) {
      expect_error([&] { second ? call() : void(output_of(layer, x, DType::kFloat16)); }, code, 1, {phrase});
    };
    refused(
        [&] {
          output_of(layer, {DType::kFloat16, {2, 9}}, DType::kFloat16);
        },
        "x has shape [2, 9], expected [2, 8]");
    refused([&] { output_of(layer, {DType::kInt8, {2, 8}}, DType::kFloat16); }, "x is int8");
    refused([&] { layer.forward(x.view(), x.view()); }, "out has shape [2, 8], expected [2, 100]");
    refused([&] { layer.forward(outs[0].view(), {}); }, "x has shape []");
    refused(
        [&] {
          Linear::forward_together({{layer, outs[0].view()}, {foreign, outs[1].view()}}, x.view());
        },
        "layer 1 belongs to another team");
    refused(
        [&] {
          Linear::forward_together(std::vector<LinearOutput>(65, {layer, outs[0].view()}), x.view());
        },
        "65 layers, expected 1 to 64");
    refused([&] { output_of(layer, x, DType::kFloat32); }, "out=fp32", ErrorCode::kMismatch);
    refused([&] { output_of(layers[1], x, DType::kFloat16); }, "layers=[1]", ErrorCode::kMismatch);
    x.set(15, static_cast<float>(world.pe()));
    expect_error([&] { output_of(layer, x, DType::kFloat16, {true}); }, ErrorCode::kMismatch, 1, {"their hash"});

    const auto make = [&](const LinearConfig& config) {
      Linear(world, {weight.view()}, second ? config : LinearConfig{});
    };
    expect_error([&] { make({.outputs = 100}); }, ErrorCode::kInvalidArgument, 1,
                 {"weight has 100 rows, and this PE holds 36 of 100 outputs"});
    expect_error([&] { make({Quantization::kInt8}); }, ErrorCode::kMismatch, 1, {"weights=floats", "weights=int8"});
    const Weight huge{{weight.at(0), DType::kFloat16, {1 << 24, 1 << 24}, {0, 0}}};
    expect_error([&] { Linear(world, huge); }, ErrorCode::kOutOfMemory, 0, {"256 TiB", "on each of 2 PEs"});
    EXPECT_EQ(output_of(layer, x, DType::kFloat16)[0], 0);
  });
}

TEST(LinearFaults, AKilledPeIsNamed) {
  const Values weight(DType::kBFloat16, {1024, 1024});
  for (const int source : {-1, 0, 1}) {
    const auto body = [&](const InitOptions& options) {
      const Team world = init(options);
      const Linear layer(world, {weight.view()});
      const Values x(DType::kBFloat16, {source < 0 || source == world.pe() ? 300 : 0, 1024});
      if (world.pe() == 1) kill_self_after(7ms);
      const auto serve = [&] {
        while (true) output_of(layer, x, DType::kBFloat16, {source < 0});
      };
      expect_lost(serve, 1);
    };
    EXPECT_THAT(run_processes(3, body), ElementsAre(0, kKilled, 0));
  }
}

}  // namespace
}  // namespace symfuse::test
