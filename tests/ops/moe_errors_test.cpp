#include <csignal>
#include <thread>

#include "ops/moe_model.h"
#include "support/jobs.h"

namespace symfuse::test {
namespace {

using testing::Each;
using testing::ElementsAre;

const MoeConfig kConfig{2, 8, 4, DType::kFloat16};

struct Arguments {
  TensorView out;
  ConstTensorView x;
  ConstTensorView ids;
  ConstTensorView weights;
  MoeOptions options;
};

TEST(MoeErrors, BadInputOnOnePeIsAnErrorOnAllAndTouchesNoOutput) {
  const Model model(kConfig, true);
  const Tokens tokens = model.tokens(3, 2);
  run_job(2, [&](Team& world) {
    MoeLayer layer = model.layer(world);
    const auto refused = [&](const std::function<void(Arguments&)>& spoil, const std::string& phrase,
                             ErrorCode code = ErrorCode::kInvalidArgument) {
      Values out = tokens.x;
      Arguments a{out.view(), tokens.x.view(), tokens.id_view(), tokens.weights.view(), {}};
      if (world.pe() == 1) spoil(a);
      expect_error([&] { layer.forward(a.out, a.x, a.ids, a.weights, a.options); }, code, 1, {phrase});
      EXPECT_EQ(out.bytes(), tokens.x.bytes());
      EXPECT_EQ(relative_error(forward(layer, tokens), model.reference(tokens)), 0);
    };
    const auto with_id = [](int64_t id) {
      return [ids = std::vector<int64_t>{0, 1, 0, 1, 0, id}](Arguments& a) { a.ids = {ids.data(), {3, 2}}; };
    };
    refused(with_id(2), "moe: PE 1, token 2: expert id 2 is out of range (2 experts; -1 marks an empty slot)");
    refused(with_id(-2), "expert id -2");
    refused(with_id(int64_t{1} << 32), "expert id 4294967296");
    refused([](Arguments& a) { a.x = {a.x.data(), DType::kBFloat16, {3, 8}}; }, "x is bf16, expected fp16");
    refused([](Arguments& a) { a.x = {a.x.data(), DType::kFloat16, {3, 7}}; }, "x has shape [3, 7], expected [3, 8]");
    refused([](Arguments& a) { a.x = {nullptr, DType::kFloat16, {3, 8}}; }, "pointer is null");
    refused([](Arguments& a) { a.x = {a.x.data(), DType::kFloat16, {INT64_MAX, 8}}; }, "overflows");
    refused([](Arguments& a) { a.x = {a.x.data(), DType::kFloat16, {3, 8}, {1, 3}}; }, "stride of 3");
    refused([](Arguments& a) { a.x = {}; }, "x has shape []: expected 2 axes");
    refused(
        [](Arguments& a) {
          a.out = {a.out.data(), DType::kFloat16, {3, 8}, {4, 1}};
        },
        "the strides of out make its elements overlap");
    refused([](Arguments& a) { a.ids = a.weights; }, "expert_ids is fp32");
    refused([](Arguments& a) { a.weights = a.weights.transposed(); }, "expert_weights has shape [2, 3]");
    refused([](Arguments& a) { a.options.capacity = -1; }, "capacity is -1");
    refused([](Arguments& a) { a.options.capacity = 5; }, "capacity=5", ErrorCode::kMismatch);
  });
}

TEST(MoeErrors, UnequalLayersShowBothValues) {
  run_job(2, [](Team& world) {
    const bool second = world.pe() == 1;
    const auto disagree = [&](const MoeConfig& other, bool int8, const std::vector<std::string>& phrases) {
      expect_error([&] { Model(second ? other : kConfig, second && int8).layer(world); }, ErrorCode::kMismatch, 1,
                   phrases);
    };
    disagree({2, 9, 4, DType::kFloat16}, false, {"hidden_size=8", "hidden_size=9"});
    disagree({2, 8, 4, DType::kBFloat16}, false, {"dtype=fp16", "dtype=bf16"});
    disagree(kConfig, true, {"weights=floats", "weights=int8"});
    const Model model(kConfig, false);
    expect_error(
        [&] {
          model.layer(world, Placement::from_owners({world.pe(), 1}));
        },
        ErrorCode::kMismatch, 1, {"placement"});
    MoeLayer layers[] = {model.layer(world), model.layer(world)};
    expect_error([&] { forward(layers[world.pe()], model.tokens(1, 1)); }, ErrorCode::kMismatch, 1,
                 {"layer=0", "layer=1"});
  });
}

TEST(MoeErrors, BadLayersAreNamed) {
  const Team world = init({.pes = 1});
  const Model floats(kConfig, false);
  const Model integers(kConfig, true);
  const MoeWeights good{{floats.gate_up.view()}, {floats.down.view()}};
  const auto refused = [&](const MoeConfig& config, const MoeWeights& weights, const std::string& phrase,
                           ErrorCode code = ErrorCode::kInvalidArgument) {
    expect_error([&] { MoeLayer(world, config, weights); }, code, 0, {phrase});
  };
  refused({0, 8, 4}, good, "num_experts is 0");
  refused({2, -8, 4}, good, "hidden_size is -8");
  refused({2, 8, 4, DType::kInt8}, good, "dtype is int8");
  refused({2, 8, 4, DType::kBFloat16}, good, "gate_up is fp16, expected the layer's bf16");
  refused({2, 8, 4, DType::kFloat16, {}, Placement::from_owners({0, 1})}, good, "expert 1 on PE 1, in a team of 1");
  MoeConfig narrow = kConfig;  // A GPU has no other fp16 layer.
  narrow.arithmetic = Arithmetic::kNarrow;
  refused(narrow, {good.gate_up, good.gate_up}, "down has shape [2, 8, 8], expected [2, 8, 4]");
  refused(narrow, {{integers.gate_up.view()}, good.down}, "gate_up.scales has shape []");

  const auto everywhere_the_same = [&](const MoeConfig& c) {
    return MoeWeights{
        {{floats.down.at(0), c.dtype, {c.num_experts, 2 * c.intermediate_size, c.hidden_size}, {0, 0, 0}}},
        {{floats.down.at(0), c.dtype, {c.num_experts, c.hidden_size, c.intermediate_size}, {0, 0, 0}}}};
  };
  const MoeConfig huge{1024, 1 << 20, 1 << 20};
  refused(huge, everywhere_the_same(huge), "6 PiB", ErrorCode::kOutOfMemory);
  MoeConfig deep{1, 131072, 1, DType::kBFloat16, Quantization::kInt8};
  deep.arithmetic = Arithmetic::kNarrow;
  refused(deep, everywhere_the_same(deep), "exact only up to 131071");
}

TEST(MoeErrors, AWorkspaceTooSmallForOneTokenSaysWhatItNeeds) {
  const Model model({2, 1024, 4, DType::kFloat32}, false);
  const auto body = [&](Team& world) {
    MoeLayer layer = model.layer(world);
    expect_error([&] { forward(layer, model.tokens(1, 1)); }, ErrorCode::kInvalidArgument, {},
                 {"needs 12416 bytes", "has 4096"});
  };
  run_job(2, body, {.workspace_bytes = 4096});
}

TEST(MoeFaults, APeKilledBeforeOrInsideACallIsNamed) {
  const Model model({2, 512, 512, DType::kBFloat16}, false);
  const Tokens tokens = model.tokens(200, 4);
  for (const int delay : {0, 1, 7, 23, 50}) {
    const auto body = [&](InitOptions options) {
      options.threads = 1 + delay % 2;
      options.workspace_bytes = 1 << 18;
      const Team world = init(options);
      MoeLayer layer = model.layer(world);
      if (world.pe() == 1 && delay == 0) std::raise(SIGKILL);
      if (world.pe() == 1) kill_self_after(delay * 1ms);
      expect_lost(
          [&] {
            while (true) forward(layer, tokens);
          },
          1);
    };
    EXPECT_THAT(run_processes(2, body), ElementsAre(0, kKilled));
  }
}

TEST(MoeFaults, APeThatUnwindsLeavesAtOnceAndIsNamed) {
  const Model model(kConfig, false);
  const auto body = [&](const InitOptions& options) {
    try {
      const Team world = init(options);
      const auto buffer = world.alloc<int>(1000);
      MoeLayer layer = model.layer(world);
      if (world.pe() == 1) throw std::domain_error("mine");
      // PE 0 makes no collective call here, so PE 1 gets out only if none of its destructors waits.
      expect_error([&] { world.wait_until(buffer.at(0), Compare::kEqual, 1); }, ErrorCode::kPeerLost, 1,
                   {"PE 1 left the job because of an exception"});
      expect_lost([&] { forward(layer, model.tokens(1, 1)); }, 1);
    } catch (const std::domain_error&) {
      EXPECT_EQ(options.pe, 1);
    }
  };
  EXPECT_THAT(run_processes(2, body), Each(0));
}

}  // namespace
}  // namespace symfuse::test
