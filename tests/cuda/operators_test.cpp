// What the CPU's tests cannot show through the mirror: calls that follow each other on a stream with no wait between
// them, PEs that are processes, symmetric inputs, and the same bits as the CPU's.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "cuda/gpu.h"
#include "ops/moe_model.h"

namespace symfuse::test {
namespace {

/// Results that are looked at only after all calls have been made.
class Later {
 public:
  /// Keeps an array for as long as copies of it may be queued.
  template <class T>
  T& keep(T value) {
    const auto kept = std::make_shared<T>(std::move(value));
    kept_.push_back(kept);
    return *kept;
  }

  void expect(const ConstTensorView& got, Values want, double tolerance = 0) {
    results_.push_back({got, std::move(want), tolerance});
  }

  void check(const Card& card) const {
    for (std::size_t i = 0; i < results_.size(); ++i)
      EXPECT_LE(relative_error(card.download(results_[i].got), results_[i].want), results_[i].tolerance)
          << "result " << i;
  }

 private:
  struct Result {
    ConstTensorView got;
    Values want;
    double tolerance;
  };

  std::vector<std::shared_ptr<void>> kept_;
  std::vector<Result> results_;
};

/// Small whole numbers, whose products and sums are exact in any order.
Values whole_numbers(DType type, const Dims& shape, std::mt19937_64& random) {
  Values values(type, shape);
  for (int64_t i = 0; i < values.count(); ++i) values.set(i, static_cast<float>(random() % 9) - 4);
  return values;
}

/// The layer of `model` for `card`, from weights on the host.
MoeLayer layer_on(const Card& card, const Team& world, Model model, const Placement& placement = {}) {
  model.config.device = card.device();
  return model.layer(world, placement);
}

void forward_later(Later& later, Card& card, MoeLayer& on_gpu, MoeLayer& on_cpu, Tokens given, double tolerance) {
  const Tokens& tokens = later.keep(std::move(given));
  const TensorView x = card.upload(tokens.x.view());
  on_gpu.forward(x, x, card.upload(tokens.id_view()), card.upload(tokens.weights.view()), {.stream = card.stream()});
  later.expect(x, forward(on_cpu, tokens), tolerance);
}

/// One call, chosen by `choice` alike on all PEs, on the GPU and then on the CPU.
void call_later(Later& later, Card& card, const Team& world, std::mt19937_64& choice, std::mt19937_64& random) {
  const int kind = static_cast<int>(choice() % 7);
  const DType type = choice() % 2 == 0 ? DType::kFloat16 : DType::kFloat32;
  const int64_t pes = world.size();
  const int64_t rows = pes * (1 + static_cast<int64_t>(choice() % 70));
  const int64_t columns = 4 * (1 + static_cast<int64_t>(choice() % 12));
  Values& a = later.keep(whole_numbers(type, {rows, columns}, random));
  Values& b = later.keep(whole_numbers(type, {columns, columns}, random));
  const int64_t out_rows = kind < 2 ? rows * pes : kind < 4 ? rows / pes : rows;
  const auto run = [&](const TensorView& out, const ConstTensorView& in, const ConstTensorView& weights,
                       Stream stream) {
    if (kind == 0) world.all_gather(out, in, {.stream = stream});
    if (kind == 1) all_gather_matmul(world, out, in, weights, {.stream = stream});
    if (kind == 2) world.reduce_scatter(out, in, {.stream = stream});
    if (kind == 3) matmul_reduce_scatter(world, out, in, weights, {.stream = stream});
    if (kind == 4) world.all_reduce(out, in, {.stream = stream});
    if (kind == 5) world.all_to_all(out, in, {.stream = stream});
    if (kind == 6) matmul_all_reduce(world, out, in, weights, {.stream = stream});
  };
  Values want(type, {out_rows, columns});
  const TensorView out =
      TensorView(card.allocate(std::ssize(want.bytes())), type, {out_rows, columns}).on(card.device());
  run(out, card.upload(a.view()), card.upload(b.view()), card.stream());
  run(want.view(), a.view(), b.view(), {});
  later.expect(out, want);
}

void run_mixed_calls(int pes, int64_t workspace_bytes) {
  const Model model({5, 40, 24, DType::kFloat16}, true);
  const auto body = [&](Team& world) {
    Later later;
    Card cards[] = {Card(world), Card(world)};  // Two streams, in turn.
    MoeLayer on_gpu = layer_on(cards[0], world, model);
    MoeLayer on_cpu = model.layer(world);
    std::mt19937_64 choice(pes);
    std::mt19937_64 random(world.pe());
    for (int call = 0; call < 40; ++call) {
      Card& card = cards[random() % 2];
      if (call % 4 == 3) {
        forward_later(later, card, on_gpu, on_cpu, model.tokens(static_cast<int64_t>(random() % 30), 3, random()), 0);
      } else {
        call_later(later, card, world, choice, random);
      }
    }
    cards[1].wait();
    later.check(cards[0]);
  };
  run_job(pes, body, {.workspace_bytes = workspace_bytes});
}

TEST(GpuOperators, CallsWithNoWaitBetweenThemGiveTheCpusResultsOnOneTwoAndFourPes) {
  set_variable("EMULATOR_CHECK_FREES", "1");
  for (const int pes : {1, 2, 4}) run_mixed_calls(pes, 1 << 26);
}

TEST(GpuOperators, SoTheyDoInManyRoundsWithoutPeerAccessOrBatchedGemms) {
  set_variable("EMULATOR_NO_PEER_ACCESS", "1");
  set_variable("EMULATOR_NO_BATCHES", "1");
  for (const int pes : {1, 3}) run_mixed_calls(pes, 12000);
}

TEST(GpuOperators, SymmetricArraysAreReadInPlaceAndTheWorkspaceGrows) {
  set_variable("EMULATOR_CHECK_FREES", "1");
  run_job(3, [](Team& world) {
    const Card card(world);
    for (const int64_t count : {5, 400000}) {
      const auto array = world.alloc<float>(3 * count, {card.device()});
      std::vector<float> values(3 * count);
      const auto fill = [&] {
        std::iota(values.begin(), values.end(), world.pe() * 1000);
        card.copy(array.data(), values.data(), 12 * count);
      };
      const auto read = [&](int64_t index) { return card.download(array.at(index))[0]; };
      fill();
      world.all_gather(array, array.slice(world.pe() * count, count), {.stream = card.stream()});
      for (const int pe : {0, 1, 2}) EXPECT_EQ(read(pe * count + 4), pe * (count + 1000) + 4);
      fill();
      world.broadcast(array, 2, {card.stream()});
      EXPECT_EQ(read(3 * count - 1), 3 * count + 1999);
      fill();
      world.all_reduce(array, array, {.stream = card.stream()});
      for (const int64_t index : {int64_t{0}, 2 * count - 1, 3 * count - 1}) EXPECT_EQ(read(index), 3 * index + 3000);
    }
  });
}

TEST(GpuOperators, Int8ExpertsGiveTheCpusBitsUnderAnyPlacementAndFloatsComeClose) {
  const auto body = [](Team& world) {
    Later later;
    Card card(world);
    std::mt19937_64 choice(7);
    const auto draw = [&](int64_t most) { return 1 + static_cast<int64_t>(choice() % most); };
    for (int trial = 0; trial < 12; ++trial) {
      const DType type = std::array{DType::kFloat16, DType::kBFloat16, DType::kFloat32}[trial % 3];
      const bool int8 = trial % 2 == 0;
      Model model({draw(9), draw(trial == 0 ? 2500 : 150), draw(trial == 2 ? 1300 : 70), type}, int8 && trial < 6,
                  trial);
      if (int8) model.config.quantize = Quantization::kInt8;
      std::vector<int> owners(model.config.num_experts);
      for (int& owner : owners) owner = static_cast<int>(draw(world.size()) - 1);
      MoeLayer on_gpu = layer_on(card, world, model, Placement::from_owners(owners));
      MoeLayer on_cpu = model.layer(world);
      const Tokens tokens = model.tokens(world.pe() == trial ? 0 : 9 + world.pe(), 4, world.pe());
      forward_later(later, card, on_gpu, on_cpu, tokens, int8 ? 0 : type == DType::kBFloat16 ? 8e-3 : 1e-3);
    }
    later.check(card);
  };
  run_job(3, body, {.transport = "delayed", .workspace_bytes = 200000});
}

TEST(GpuOperators, ExpertsShareBatchesOrSpanSeveralWhateverTheirLoad) {
  // The least workspace takes many rounds. The others take one, in waves of 16, 48 and 96 wide intermediate rows.
  const Model model({12, 4, 400, DType::kFloat16}, true);
  std::mt19937_64 random(1);
  for (const int64_t workspace : {3000, 25000, 80000, 170000}) {
    const Team world = init({.pes = 1, .workspace_bytes = workspace});
    Later later;
    Card card;
    MoeLayer on_gpu = layer_on(card, world, model);
    MoeLayer on_cpu = model.layer(world);
    for (const std::vector<int64_t>& busy : {std::vector<int64_t>{5}, {0, 11}, {2, 3, 3, 3, 4, 7, 9, 9}}) {
      Tokens tokens = model.tokens(110, 1);
      for (int64_t& id : tokens.ids) id = busy[random() % busy.size()];
      forward_later(later, card, on_gpu, on_cpu, tokens, 0);
    }
    later.check(card);
  }
}

TEST(GpuOperators, ExpertsLoadOneByOneWithGateAndUpInAnyArrangement) {
  const Team world = init({.pes = 1});
  const Model model({3, 21, 9, DType::kFloat16}, true);
  Card card;
  MoeConfig config = model.config;
  config.device = card.device();
  const auto rows = [](const Values& stack, const Values& scales, int64_t first, int64_t count) {
    return Weight{{stack.at(first * stack.size(2)), DType::kInt8, {count, stack.size(2)}},
                  {scales.at(first), DType::kFloat32, {count}}};
  };
  for (const bool interleaved : {false, true}) {
    const auto loader = [&](int64_t expert) {
      const Weight down = rows(model.down, model.down_scales, 21 * expert, 21);
      const auto half = [&](int64_t first, int64_t count) {
        return rows(model.gate_up, model.gate_up_scales, 18 * expert + first, count);
      };
      return interleaved ? MoeWeights{.gate_up = half(0, 18), .down = down, .interleaved = true}
                         : MoeWeights{.down = down, .gate = half(9, 9), .up = half(0, 9)};
    };
    Later later;
    MoeLayer on_gpu = MoeLayer::load(world, config, loader);
    MoeLayer on_cpu = MoeLayer::load(world, model.config, loader);
    forward_later(later, card, on_gpu, on_cpu, model.tokens(20, 2), 0);
    later.check(card);
  }
}

TEST(GpuOperators, WhatGpusLackIsRefusedByName) {
  const Team world = init({.pes = 1});
  const Model floats({1, 32, 32, DType::kFloat32}, false);
  const Model integers({1, 32, 32, DType::kFloat32}, true);
  Card card;
  const auto refused = [&](const std::function<void(MoeConfig&, MoeWeights&)>& ask, const std::string& phrase) {
    MoeConfig config = floats.config;
    config.device = card.device();
    MoeWeights weights{{floats.gate_up.view()}, {floats.down.view()}};
    ask(config, weights);
    expect_error([&] { MoeLayer(world, config, weights); }, ErrorCode::kInvalidArgument, 0, {phrase});
  };
  refused([](MoeConfig&, MoeWeights& w) { w.down.format = "q4_k"; }, "down has the format q4_k, and GPUs have only");
  refused([&](MoeConfig&, MoeWeights& w) { w.down.bias = floats.down_scales.view(); }, "down has a bias");
  refused(
      [&](MoeConfig&, MoeWeights& w) {
        w.down = {integers.down.view(), integers.down_scales.view()};
      },
      "both or neither");
  const auto standard = [&](const std::function<void(MoeConfig&, MoeWeights&)>& ask, const std::string& what) {
    const auto both = [&](MoeConfig& c, MoeWeights& w) {
      c.arithmetic = Arithmetic::kStandard;
      ask(c, w);
    };
    refused(both, what + ", GPUs have only the narrow arithmetic, which rounds more: ask for it with arithmetic=");
  };
  const MoeWeights int8{{integers.gate_up.view(), integers.gate_up_scales.view()},
                        {integers.down.view(), integers.down_scales.view()}};
  standard([&](MoeConfig&, MoeWeights& w) { w = int8; }, "for int8 weights");
  standard([](MoeConfig& c, MoeWeights&) { c.quantize = Quantization::kInt8; }, "for int8 weights");
  standard([](MoeConfig& c, MoeWeights&) { c.dtype = DType::kFloat16; }, "for fp16");
  Values spoiled = integers.down_scales;
  spoiled.set(7, NAN);
  refused(
      [&](MoeConfig&, MoeWeights& w) {
        w = {int8.gate_up, {integers.down.view(), card.upload(spoiled.view())}};
      },
      "the scale of down[0] is nan at [7]");
  refused([](MoeConfig& c, MoeWeights&) { c.quantize = Quantization::kFp8; }, "quantize is fp8");
  refused([](MoeConfig& c, MoeWeights&) { c.activation = Activation::kGptOss; }, "the activation is gpt_oss");
  refused([](MoeConfig& c, MoeWeights&) { c.limit = 10; }, "a limit");
  refused([](MoeConfig& c, MoeWeights&) { c.weighting = Weighting::kInput; }, "the weighting is input");
  const Weight on_card{.data = card.upload(floats.down.view()), .format = "f32"};
  expect_error([&] { PackedMatrix::from_weight(world, on_card); }, ErrorCode::kInvalidArgument, {}, {"the format f32"});
  expect_error([&] { GroupedMatmul(world, on_card); }, ErrorCode::kInvalidArgument, {}, {"runs only on CPUs"});
}

TEST(GpuOperators, NaNOrInfinitySpoilsOnlyItsOwnToken) {
  const Team world = init({.pes = 1});
  for (const bool int8 : {false, true}) {
    const Model model({2, 21, 9, DType::kFloat16}, int8);
    Tokens tokens = model.tokens(4, 2);
    tokens.ids = {0, 1, 1, 0, 0, 1, 1, 0};
    tokens.x.set(20, NAN);
    tokens.x.set(2 * 21, INFINITY);
    Card card;
    const TensorView x = card.upload(tokens.x.view());
    layer_on(card, world, model)
        .forward(x, x, card.upload(tokens.id_view()), card.upload(tokens.weights.view()), {0, card.stream()});
    const Values out = card.download(x);
    EXPECT_LE(relative_error(out.take({1, 3}), model.reference(tokens).take({1, 3})), 1e-3);
    EXPECT_FALSE(std::isfinite(out[0]) || std::isfinite(out[2 * 21]));
  }
}

}  // namespace
}  // namespace symfuse::test
