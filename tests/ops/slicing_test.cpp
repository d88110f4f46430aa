// The MoE layer under every placement, and with every way to bring the tokens.

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "ops/coded_model.h"
#include "support/spread.h"

namespace symfuse::test {
namespace {

using testing::Each;
using testing::ElementsAre;

Placement draw_placement(int pes, int64_t experts) {
  int size = draw_from<int>({1, 2, 2, 3, 4, pes});
  if (pes % size != 0) size = pes;
  const int turn = draw(0, 1) * draw(1, 9);
  if (size == pes && draw(0, 1) == 1) return Placement::sliced().rotated(turn);
  if (draw(0, 1) == 1) return Placement::sliced(size).rotated(turn);
  std::vector<int> owners(experts);
  for (int& owner : owners) owner = draw<int>(0, pes / size - 1);
  return Placement::sliced(size, Placement::from_owners(owners)).rotated(turn);
}

/// Any format, activation and type. Per-channel int8 comes from quantizing floats.
CodedModel draw_model() {
  const std::vector<Scheme> schemes = all_schemes();
  MoeConfig config{draw(1, 6), draw(1, 330), draw(1, 260), static_cast<DType>(draw(0, 2))};
  config.activation = static_cast<Activation>(draw(0, 5));
  config.weighting = static_cast<Weighting>(draw(0, 1));
  config.quantize_activations = draw(0, 1) == 1;
  config.arithmetic = static_cast<Arithmetic>(draw(0, 1));
  const bool int8 = draw(0, 3) == 0;
  if (int8) config.quantize = Quantization::kInt8;
  const auto scheme = [&] { return int8 ? Scheme{"bf16"} : draw_from(schemes); };
  const std::optional<Scheme> gate = draw(0, 1) == 1 ? std::optional(scheme()) : std::nullopt;
  const Scheme up = scheme();
  const Scheme down = scheme();
  const bool biased = draw(0, 1) == 1;
  const bool interleaved = draw(0, 1) == 1;
  return {config, gate, up, down, biased, interleaved, std::mt19937_64(draw(0, 999))};
}

/// From nothing but this PE's rows, where those are views of the model's.
MoeLayer layer_of_local_rows(const CodedModel& model, const Team& team, const Placement& placement) {
  MoeConfig config = model.config;
  config.placement = placement;
  return MoeLayer::load(team, config, [&](int64_t expert) {
    const MoeWeights whole = model.weights([&](const RandomWeight& stack) { return stack.matrix(expert); });
    const RowRange middle = local_rows(team, config.intermediate_size, placement);
    if (whole.gate.group_outputs + whole.up.group_outputs + whole.gate_up.group_outputs + whole.down.group_outputs >
            0 ||
        model.joined != model.interleaved) {
      return MoeWeights(whole);
    }
    return MoeWeights{only_rows(whole.gate_up, {2 * middle.first, 2 * middle.count}),
                      only_rows(whole.down, local_rows(team, config.hidden_size, placement)),
                      only_rows(whole.gate, middle),
                      only_rows(whole.up, middle),
                      whole.interleaved,
                      true};
  });
}

SYMFUSE_ON_EACH_TRANSPORT(Slicing);

TEST_P(Slicing, AnyPlacementPoolAndSourcesGiveTheBitsOfOnePe) {
  check_property(150, [] {
    const CodedModel model = draw_model();
    const Sources sources = draw_sources(draw<int>(1, 8));
    const Placement placement = draw_placement(sources.pes(), model.config.num_experts);
    const bool only_local_rows = draw(0, 1) == 1;
    const Tokens tokens = model.tokens(sources.total(), draw(0, 5));
    MoeLayer alone = model.whole_layer(init({.pes = 1, .threads = 1}));
    Values want = tokens.x;
    const MoeStats& load = alone.forward(want.view(), want.view(), tokens.id_view(), tokens.weights.view());

    std::atomic<int> wrong = 0;
    const auto body = [&](Team& world) {
      MoeLayer layer =
          only_local_rows ? layer_of_local_rows(model, world, placement) : model.loaded_layer(world, placement);
      for (int call = 0; call < 2; ++call) {
        Tokens mine = tokens.slice(sources.first(world.pe()), sources.counts[world.pe()]);
        std::vector rows = layer
                               .forward(mine.x.view(), mine.x.view(), mine.id_view(), mine.weights.view(),
                                        {.same_tokens = sources.same})
                               .rows_per_expert;
        world.all_reduce(rows, rows);
        wrong += mine.x.bytes() != want.take(sources.rows(world.pe())).bytes() || rows != load.rows_per_expert ? 1 : 0;
      }
    };
    run(sources.pes(), body, draw_options(sources.pes()));
    RC_ASSERT(wrong.load() == 0);
  });
}

/// Some biases are packed with their stack, and some come later.
TEST_P(Slicing, ALayerOfPackedStacksHasTheBitsOfOneThatPackedThemItself) {
  check_property(40, [] {
    const CodedModel model = draw_model();
    const int pes = draw<int>(1, 4);
    RC_PRE(!model.joined && model.up.weight().group_outputs + model.down.weight().group_outputs == 0 &&
           (!model.gate || model.gate->weight().group_outputs == 0));
    const bool later = draw(0, 1) == 1;
    const Tokens tokens = model.tokens(draw(0, 20), 3);
    MoeLayer alone = model.whole_layer(init({.pes = 1, .threads = 1}));
    const Values want = forward(alone, tokens);
    std::atomic<int> wrong = 0;
    run(pes, [&](Team& world) {
      MoeConfig config = model.config;
      config.placement = Placement::sliced();
      const auto pack = [&](const RandomWeight& whole) {
        const RowRange own = local_rows(world, whole.values().size(1), config.placement);
        const ConstTensorView& bias = whole.weight().bias;
        const auto matrix = [&](int64_t expert) {
          Weight rows = only_rows(whole.matrix(expert), own);
          if (later) rows.bias = {};
          return rows;
        };
        PackedExperts::Projection projection{GroupedMatmul::load(
            world, config.num_experts, matrix, {config.quantize, config.quantize_activations, config.arithmetic})};
        if (later && bias.rank() > 0)
          projection.bias = {
              static_cast<const float*>(bias.data()) + own.first, {bias.size(0), own.count}, bias.strides()};
        return projection;
      };
      MoeLayer layer = MoeLayer::from_packed(
          world, config,
          {model.gate ? std::optional(pack(*model.gate)) : std::nullopt, pack(model.up), pack(model.down)});
      wrong += forward(layer, tokens).bytes() != want.bytes() ? 1 : 0;
    });
    RC_ASSERT(wrong.load() == 0);
  });
}

TEST(SliceErrors, PackedStacksThatDoNotFitTheirLayerAreNamed) {
  const std::vector<float> zeros(2 * 64 * 64);
  run_threads(2, [&](Team& world) {
    const auto stack = [&](const Team& team, int64_t outputs, const GroupedOptions& options = {}) {
      return PackedExperts::Projection{GroupedMatmul(team, {{zeros.data(), {2, outputs, 64}}}, options)};
    };
    const auto good = stack(world, 64);
    const auto refused = [&](const PackedExperts& experts, const std::string& phrase) {
      const auto make = [&] {
        MoeLayer::from_packed(world, {4, 64, 64, DType::kFloat32},
                              world.pe() == 1 ? experts : PackedExperts{good, good, good});
      };
      expect_error(make, ErrorCode::kInvalidArgument, 1, {phrase});
    };
    refused({std::nullopt, good, good}, "activation silu have a gate");
    refused({good, good, stack(world, 32)}, "down has shape [2, 32, 64], expected [2, 64, 64]");
    refused({good, {good.stack, {}, std::vector<float>(3)}, good}, "up has 3 factors for 2 experts");
    refused({good, good, {good.stack, {}, std::vector<float>{1, NAN}}}, "down.factors[1] is nan");
    refused({good, stack(init({.pes = 1}), 64), good}, "up belongs to another job");
    refused({good, stack(world, 64, {.quantize_activations = true}), good},
            "up was packed with quantize_activations true");
    const auto narrow = stack(world, 64, {.arithmetic = Arithmetic::kNarrow});
    refused({good, narrow, good}, "up was packed for the narrow arithmetic, and the layer has the standard one");
    const auto int8 = stack(world, 64, {.quantize = Quantization::kInt8, .arithmetic = Arithmetic::kNarrow});
    const MoeConfig config{
        .num_experts = 4, .hidden_size = 64, .intermediate_size = 64, .arithmetic = Arithmetic::kNarrow};
    expect_error(
        [&] {
          MoeLayer::from_packed(world, config, {narrow, world.pe() == 1 ? int8 : narrow, narrow});
        },
        ErrorCode::kInvalidArgument, 1, {"both or neither must be int8"});
    refused({good, {good.stack, {zeros.data(), {2, 63}}}, good}, "up.bias has shape [2, 63], expected [2, 64]");
    const float nan = NAN;
    refused({good, {good.stack, {&nan, {2, 64}, {0, 0}}}, good}, "the bias of up[0] is nan at [0]");
  });
}

/// So many rows for each expert that, over a network, a round's tokens travel during the round before.
TEST_P(Slicing, LongBatchesOfUnequalSlotsOverlapTheirRounds) {
  const Model model({3, 130, 70, DType::kFloat16}, true);
  const auto body = [&](Team& world) {
    for (const int size : {1, 2, 4}) {
      MoeLayer layer = model.layer(world, Placement::sliced(size));
      const Tokens tokens = model.tokens(world.pe() == 1 ? 0 : 150 + 50 * world.pe(), 1 + world.pe(), world.pe());
      Values out = tokens.x;
      const MoeStats& stats = layer.forward(out.view(), tokens.x.view(), tokens.id_view(), tokens.weights.view());
      EXPECT_EQ(relative_error(out, model.reference(tokens)), 0);
      EXPECT_EQ(stats.rounds > 4, size < 4 && std::string(GetParam()) != "shm");
    }
  };
  run(4, body);
}

TEST_P(Slicing, BackToBackCallsWithChangingSourcesAreAllRight) {
  const Model model({4, 130, 70, DType::kFloat16}, true);
  std::vector<std::pair<Tokens, Values>> cases;
  for (const int count : {0, 0, 1, 2, 5, 19}) {
    const Tokens tokens = model.tokens(count, 2, count);
    cases.emplace_back(tokens, model.reference(tokens));
  }
  const int calls = (std::string(GetParam()) == "shm" ? 12000 : 900) / kSlowdown;
  const auto body = [&](Team& world) {
    MoeLayer layers[] = {model.layer(world, Placement::sliced()), model.layer(world, Placement::sliced(2)),
                         model.layer(world)};
    std::mt19937 own(world.pe() + 1);
    std::mt19937 common(0);
    for (int call = 0; call < calls; ++call) {
      if (own() % 200 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 600));
      const bool same = common() % 3 == 0;
      const auto& [tokens, want] = cases[(same ? common() : own()) % cases.size()];
      if (forward(layers[common() % 3], tokens, {.same_tokens = same}).bytes() != want.bytes())
        throw std::runtime_error("a wrong result");
    }
  };
  EXPECT_NO_THROW(run(4, body, {.workspace_bytes = 16000}));
}

TEST(Slices, APeAcrossNumaNodesAndWithOtherCachesGivesTheSameBits) {
  const CodedModel coded({3, 512, 330, DType::kBFloat16}, Scheme{"q4_k"}, {"bf16"}, {"q8_0"}, true, false,
                         std::mt19937_64(1));
  const Tokens tokens = coded.tokens(190, 2);
  const auto run = [&](int threads, int64_t count) {
    MoeLayer layer = coded.whole_layer(init({.pes = 1, .threads = threads}));
    return forward(layer, tokens.slice(0, count)).bytes();
  };
  const std::vector want = {run(1, 1), run(1, 190)};
  for (const char* description : {"package:3 numa:1 l3:1(size=1MB) l2:7(size=256KB) l1:1(size=16KB) core:1 pu:2",
                                  "package:8 numa:1 l3:1(size=1GB) l2:5(size=2MB) l1:1(size=128KB) core:1 pu:1"}) {
    const PretendedMachine machine(description);
    for (const int threads : {2, 21, 40}) EXPECT_THAT(want, ElementsAre(run(threads, 1), run(threads, 190)));
  }
}

TEST(Slices, CoverEachMatrixOnceAndBeginAtMultiplesOf64) {
  run_threads(4, [](Team& world) {
    const auto rows = [&](int64_t count, const Placement& placement) {
      const RowRange own = local_rows(world, count, placement);
      return std::pair(own.first, own.count);
    };
    using Pairs = std::vector<std::pair<int64_t, int64_t>>;
    EXPECT_EQ(rows(330, Placement::sliced()), (Pairs{{0, 128}, {128, 128}, {256, 64}, {320, 10}}[world.pe()]));
    EXPECT_EQ(rows(65, Placement::sliced()), (Pairs{{0, 64}, {64, 1}, {65, 0}, {65, 0}}[world.pe()]));
    EXPECT_EQ(rows(330, Placement::sliced(2)), (Pairs{{0, 192}, {192, 138}}[world.pe() % 2]));
    EXPECT_EQ(rows(330, {}), (Pairs{{0, 330}}[0]));
    EXPECT_THAT(local_experts(world, 3, Placement::sliced()), ElementsAre(0, 1, 2));
    EXPECT_EQ(local_experts(world, 3, Placement::sliced(2, Placement::from_owners({1, 0, 1}))),
              (world.pe() < 2 ? std::vector<int64_t>{1} : std::vector<int64_t>{0, 2}));
  });
  EXPECT_THAT(Placement::sliced(2).owners(3, 4), ElementsAre(0, 0, 2));
}

TEST(Slices, RotatedOnesAddUpToEqualShares) {
  run_threads(5, [](Team& world) {
    for (const int64_t rows : {64, 192, 768, 1408}) {
      int64_t held = 0;
      for (int turn = 0; turn < world.size(); ++turn)
        held += local_rows(world, rows, Placement::sliced().rotated(turn)).count;
      EXPECT_EQ(held, rows);
    }
    const RowRange own = local_rows(world, 500, Placement::sliced().rotated(1));
    EXPECT_EQ(own.first, (std::array{0, 128, 192, 256, 384}[world.pe()]));
    EXPECT_EQ(own.count, (std::array{128, 64, 64, 128, 116}[world.pe()]));
  });
  EXPECT_THAT([] { Placement::sliced().rotated(-1); }, testing::ThrowsMessage<Error>(testing::HasSubstr("turn is -1")));
}

/// Each output has a page, with its codes, scales, zero points and bias. Only this PE's pages can be read.
TEST(Slices, APeReadsNoOtherRow) {
  constexpr int64_t kWidth = 256;
  const int64_t page = ::sysconf(_SC_PAGESIZE);
  run_job(3, [&](Team& world) {
    const RowRange own = local_rows(world, kWidth, Placement::sliced());
    auto* const pages =
        static_cast<std::uint8_t*>(::mmap(nullptr, 2 * kWidth * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    for (const int64_t first : {own.first, kWidth + own.first})
      ASSERT_EQ(::mprotect(pages + first * page, own.count * page, PROT_READ), 0);
    const auto matrix = [&](int64_t rows) {
      return Weight{.data = {pages, {rows, kWidth / 2}, {page, 1}},
                    .scales = {pages + 128, DType::kFloat32, {rows, 8}, {page / 4, 1}},
                    .format = "int4",
                    .group_size = 32,
                    .zero_points = {pages + 256, {rows, 8}, {page, 1}},
                    .bias = {pages + 512, DType::kFloat32, {rows}, {page / 4}}};
    };
    const MoeLayer layer =
        MoeLayer::load(world, {1, kWidth, kWidth, DType::kFloat32, {}, Placement::sliced()}, [&](int64_t) {
          return MoeWeights{matrix(2 * kWidth), matrix(kWidth)};
        });
    const Linear linear(world, matrix(kWidth));
    EXPECT_EQ(layer.weight_bytes(), 3 * linear.weight_bytes());
    EXPECT_LT(linear.weight_bytes(), own.count * kWidth);
  });
}

TEST(Slices, ACapacityIsAGroupsAndCountsTheSameTokensOnce) {
  const Model model({4, 70, 66, DType::kFloat16}, true);
  const Tokens tokens = model.tokens(20, 4);
  const Values on_one = model.run(tokens, {.tokens = {20}, .capacity = 23});
  const Values on_two = model.run(tokens, {.tokens = {10, 10}, .capacity = 23});
  EXPECT_NE(on_one.bytes(), on_two.bytes());
  EXPECT_EQ(model.run(tokens, {{5, 5, 5, 5}, Placement::sliced(), {}, 23}).bytes(), on_one.bytes());
  EXPECT_EQ(model.run(tokens, {{5, 5, 5, 5}, Placement::sliced(2), {}, 23}).bytes(), on_two.bytes());
  run_threads(4, [&](Team& world) {
    MoeLayer layer = model.layer(world, Placement::sliced(2));
    EXPECT_EQ(forward(layer, tokens, {.capacity = 23, .same_tokens = true}).bytes(), on_two.bytes());
  });
}

TEST(SliceErrors, TokensThatAreNotTheSameAreAMismatch) {
  const Model model({2, 70, 8, DType::kFloat16}, true);
  Tokens tokens = model.tokens(3, 2);
  tokens.ids = {0, 1, 1, 0, 0, -1};
  run_job(2, [&](Team& world) {
    for (const Placement& placement : {Placement(), Placement::sliced()}) {
      MoeLayer layer = model.layer(world, placement);
      const auto call = [&](const std::function<void(Tokens&)>& change, bool same = true) {
        Tokens mine = tokens;
        if (world.pe() == 1) change(mine);
        return forward(layer, mine, {.same_tokens = same});
      };
      const auto differ = [&](const std::function<void(Tokens&)>& change, const std::string& phrase) {
        expect_error([&] { call(change); }, ErrorCode::kMismatch, 1, {phrase});
      };
      differ([](Tokens& t) { *t.x.at(209) ^= std::byte{1}; }, "their hash");
      differ([](Tokens& t) { t.x = t.x.take({1, 0, 2}); }, "their hash");
      differ(
          [](Tokens& t) {
            for (const int i : {3, 17, 19}) t.x.at(i)[1] ^= std::byte{128};
          },
          "their hash");
      differ([](Tokens& t) { t.ids[5] = 1; }, "their hash");
      differ([](Tokens& t) { t.weights.set(4, 2); }, "their hash");
      differ([](Tokens& t) { t = t.slice(0, 2); }, "same tokens=2");
      expect_error([&] { call([](Tokens&) {}, world.pe() == 0); }, ErrorCode::kMismatch, 1, {"same tokens=3"});
      // The weight of an empty slot is never used.
      EXPECT_EQ(call([](Tokens& t) { t.weights.set(5, NAN); }).bytes(), model.reference(tokens).bytes());
    }
  });
}

TEST(SliceErrors, BadPlacementsAndSlicesAreNamed) {
  const Model model({2, 128, 128, DType::kFloat16}, false);
  run_job(2, [&](Team& world) {
    const auto refused = [&](const std::function<void()>& call, const std::string& phrase) {
      expect_error(call, ErrorCode::kInvalidArgument, 0, {phrase});
    };
    const auto make = [&](const Placement& placement, bool only_local_rows = false, const std::string& name = "") {
      MoeConfig config = model.config;
      config.placement = placement;
      config.name = name;
      MoeLayer(world, config, {{model.gate_up.view()}, {model.down.view()}, {}, {}, false, only_local_rows});
    };
    refused([&] { make(Placement::sliced(3)); }, "groups of 3 PEs, which do not divide a team of 2");
    refused([&] { make(Placement::sliced(2, Placement::from_owners({0, 1}))); }, "expert 1 on group 1");
    refused([&] { make(Placement::sliced(), true); }, "gate_up has shape [2, 256, 128], expected [2, 128, 128]");
    refused([&] { Dispatcher(world, {2, 8, DType::kFloat16, Placement::sliced()}); }, "only whole experts");
    expect_error(
        [&] {
          make(world.pe() == 0 ? Placement::sliced() : Placement::from_owners({1, 1}));
        },
        ErrorCode::kMismatch, 1, {"PEs for an expert=2", "PEs for an expert=1"});
    expect_error([&] { make(Placement::sliced(), false, world.pe() == 0 ? "a" : "b"); }, ErrorCode::kMismatch, 1,
                 {"name=a", "name=b"});
  });
  expect_error([] { Placement::sliced(0); }, ErrorCode::kInvalidArgument, {}, {"groups of 0 PEs"});
  expect_error([] { Placement::sliced(2, Placement::sliced()); }, ErrorCode::kInvalidArgument, {}, {"sliced itself"});
}

/// Rows 192 to 383 touch two blocks of 128, and so do the first 192 of a matrix: the shapes alone cannot tell.
TEST(SliceErrors, LocalRowsThatBeginInsideABlockOfScalesAreRefused) {
  const std::vector<std::uint8_t> codes(384);
  const std::vector<float> scales(3);
  const Weight half{.data = {codes.data(), {192, 384}, {0, 1}},
                    .scales = {scales.data(), {2, 3}, {0, 1}},
                    .format = "fp8",
                    .group_size = 128,
                    .group_outputs = 128};
  run_threads(2, [&](Team& world) {
    const auto layer = [&] {
      MoeLayer::load(world, {1, 384, 384, DType::kFloat32, {}, Placement::sliced()},
                     [&](int64_t) { return MoeWeights{{}, half, half, half, false, true}; });
    };
    const std::string phrase = "group_outputs is 128, but this PE's rows begin at 192, inside a group";
    expect_error(layer, ErrorCode::kInvalidArgument, 1, {"gate." + phrase, "for groups of 64"});
    expect_error([&] { Linear(world, half, {.outputs = 384}); }, ErrorCode::kInvalidArgument, 1, {"weight." + phrase});
  });
}

TEST(SliceErrors, LocalRowsOfGateAndUpThatShareABlockOfScalesAreRefused) {
  const std::vector<std::uint8_t> codes(128);
  const float scale = 1;
  const auto rows = [&](int64_t count) {
    return Weight{{codes.data(), {count, 128}, {0, 1}}, {&scale, {1, 1}}, "fp8", 128, 128};
  };
  run_threads(2, [&](Team& world) {
    const auto layer = [&] {
      MoeLayer::load(world, {1, 128, 128, DType::kFloat32, {}, Placement::sliced()},
                     [&](int64_t) { return MoeWeights{rows(128), rows(64), {}, {}, false, true}; });
    };
    expect_error(layer, ErrorCode::kInvalidArgument, 0, {"64 of 128 rows of gate and of up", "for groups of 64"});
  });
}

TEST(SliceErrors, AnOutputThatIsTheInputShiftedIsRefused) {
  const Model model({2, 64, 64, DType::kFloat32}, false);
  const Tokens tokens = model.tokens(3, 1);
  std::vector<float> rows(4 * model.config.hidden_size);
  MoeLayer layer = model.layer(init({.pes = 1}));
  const auto call = [&] {
    layer.forward({&rows[64], {3, 64}}, {rows.data(), {3, 64}}, tokens.id_view(), tokens.weights.view());
  };
  expect_error(call, ErrorCode::kInvalidArgument, 0, {"out and x share memory"});
}

TEST(SliceErrors, TheWorkspaceThatAnErrorAsksForIsEnough) {
  const Model model({8, 256, 512, DType::kFloat16}, true);
  const Tokens tokens = model.tokens(5, 8);
  const auto body = [&](Team& world) {
    MoeLayer layer = model.layer(world, Placement::sliced());
    EXPECT_EQ(forward(layer, tokens).bytes(), model.reference(tokens).bytes());
  };
  std::string message;
  try {
    run_threads(2, body, {.workspace_bytes = 1024});
  } catch (const Error& error) {
    message = error.what();
  }
  ASSERT_THAT(message, testing::HasSubstr("needs "));
  const int64_t needed = std::stoll(message.substr(message.find("needs ") + 6));
  run_threads(2, body, {.workspace_bytes = needed});
  EXPECT_THROW(run_threads(2, body, {.workspace_bytes = needed - 1}), Error);
}

TEST(SliceFaults, AKilledPeIsNamedWhetherOrNotItHasTokens) {
  const Model model({2, 512, 512, DType::kBFloat16}, false);
  const Tokens tokens = model.tokens(100, 2);
  int delay = 0;
  for (const int size : {1, 2, 4}) {
    for (const int source : {-1, 0, 3}) {  // All with the same tokens, or one alone.
      const auto body = [&](InitOptions options) {
        options.workspace_bytes = 1 << 18;
        const Team world = init(options);
        MoeLayer layer = model.layer(world, Placement::sliced(size));
        const Tokens mine = tokens.slice(0, source < 0 || source == world.pe() ? 100 : 0);
        if (world.pe() == 3) kill_self_after(delay * 1ms + 1us);
        const auto serve = [&] {
          while (true) forward(layer, mine, {.same_tokens = source < 0});
        };
        expect_lost(serve, 3);
      };
      EXPECT_THAT(run_processes(4, body), ElementsAre(0, 0, 0, kKilled));
      delay += 3;
    }
  }
}

TEST(SliceFaults, APeWithoutTokensMayLeaveWhileAnotherComputes) {
  const Model model({2, 1024, 1024, DType::kFloat32}, false);
  Tokens tokens = model.tokens(1500 / kSlowdown, 1);
  std::ranges::fill(tokens.ids, 0);
  const auto body = [&](const InitOptions& options) {
    const Team world = init(options);
    MoeLayer layer = model.layer(world);
    const Values out = forward(layer, tokens.slice(0, world.pe() == 0 ? tokens.count() : 0));
    if (world.pe() == 1) return;
    EXPECT_LT(relative_error(out.take({0}), model.reference(tokens.slice(0, 1))), 2e-5);
  };
  EXPECT_THAT(run_processes(2, body), Each(0));
}

}  // namespace
}  // namespace symfuse::test
