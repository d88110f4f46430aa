// The operators on weights in formats. tests/python checks the formats' values against other packages.

#include <cfenv>
#include <numeric>

#include "ops/coded_model.h"
#include "support/jobs.h"
#include "support/properties.h"

namespace symfuse::test {
namespace {

constexpr DType kFloats[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

/// Three roundings to the layer's type, or two quantizations to int8, whose steps are a fiftieth of a deviation.
double tolerance_of(const MoeConfig& config) {
  if (config.quantize_activations) return 0.03;
  return config.dtype == DType::kFloat32 ? 1e-5 : config.dtype == DType::kFloat16 ? 1.5e-3 : 1.2e-2;
}

/// `up` and `down` go through all schemes as `turn` rises.
CodedModel draw_model(int64_t turn) {
  const std::vector<Scheme> schemes = all_schemes();
  MoeConfig config{draw(1, 4), draw(20, 300), draw(20, 150), kFloats[draw(0, 2)]};
  config.quantize_activations = turn / std::ssize(schemes) % 2 == 1;
  config.activation = kActivations[draw(0, 5)];
  if (draw(0, 1) == 1) config.limit = 1.5;
  if (config.activation == Activation::kGptOss && draw(0, 1) == 1) config.alpha = 0.8;
  config.weighting = draw(0, 2) == 0 ? Weighting::kInput : Weighting::kOutput;
  const std::optional<Scheme> gate = draw(0, 2) == 0 ? std::optional(draw_from(schemes)) : std::nullopt;
  return {config,
          gate,
          schemes[turn % schemes.size()],
          schemes[(turn + 5) % schemes.size()],
          draw(0, 1) == 1,
          draw(0, 1) == 1,
          std::mt19937_64(draw(0, 999))};
}

TEST(Formats, AnyKindOfExpertMatchesTheDefinition) {
  int64_t turn = 0;
  check_property(2 * static_cast<int>(all_schemes().size()), [&] {
    const CodedModel model = draw_model(turn++);
    const Tokens tokens = model.tokens(12, 3);
    MoeLayer layer = model.whole_layer(init({.pes = 1, .isa = draw_from(machine_info().isas)}));
    RC_ASSERT(relative_error(forward(layer, tokens), model.reference(tokens)) < tolerance_of(model.config));
  });
}

TEST(Formats, BitsDependOnTheTokenAndTheWeightsAlone) {
  int64_t turn = 0;
  check_property(2 * static_cast<int>(all_schemes().size()), [&] {
    const CodedModel model = draw_model(turn++);
    std::vector<int64_t> first_token = {0};
    const int pes = draw_from<int>({1, 2, 3, 5});
    for (int pe = 0; pe < pes; ++pe) first_token.push_back(first_token.back() + draw(0, draw_from<int>({1, 4, 25})));
    std::vector<int> owners(model.config.num_experts);
    for (int& owner : owners) owner = draw<int>(0, pes - 1);
    const InitOptions options{.threads = draw<int>(1, 3),
                              .transport = draw_from<std::string>({"shm", "delayed"}),
                              .workspace_bytes = draw_from<int64_t>({50000, 1 << 26})};
    const Tokens tokens = model.tokens(first_token.back(), draw(1, 4));
    Values out = tokens.x;
    const auto body = [&](Team& world) {
      MoeLayer layer = model.loaded_layer(world, Placement::from_owners(owners));
      const int64_t first = first_token[world.pe()];
      const Values mine = forward(layer, tokens.slice(first, first_token[world.pe() + 1] - first));
      std::ranges::copy(mine.bytes(), out.at(first * model.config.hidden_size));
    };
    run_threads(pes, body, options);
    MoeLayer alone = model.whole_layer(init({.pes = 1}));
    RC_ASSERT(out.bytes() == forward(alone, tokens).bytes());
  });
}

TEST(Formats, PackedWeightsAreHardlyLargerThanTheirSource) {
  const Team world = init({.pes = 1});
  std::mt19937_64 random(1);
  for (const Scheme& scheme : all_schemes()) {
    if (scheme.bits > 0 && (scheme.group_size == 48 || scheme.group_outputs == 3)) continue;  // No model has these.
    for (const int64_t inputs : {768, 2880}) {
      if (scheme.inputs_from(inputs) != inputs) continue;
      Weight weight = RandomWeight(scheme, {1, 1, inputs}, random).weight();
      weight.global_scale = {};
      int64_t source = 0;
      const std::vector<std::uint8_t> zeros(4 * inputs);
      std::vector<std::int32_t> groups(inputs);
      for (int64_t i = 0; scheme.shuffled && i < inputs; ++i)
        groups[i] = static_cast<std::int32_t>(i / scheme.group_size);
      for (ConstTensorView* view : {&weight.data, &weight.scales, &weight.zero_points}) {
        if (view->rank() == 0) continue;
        const int64_t rows = view != &weight.data && scheme.group_outputs > 0 ? 768 / scheme.group_outputs : 768;
        *view = {zeros.data(), view->dtype(), {1, rows, view->size(2)}, {0, 0, 1}};
        source += rows * view->size(2) * size_of(view->dtype());
      }
      if (scheme.shuffled) weight.group_index = {groups.data(), {1, inputs}};
      const int percent =
          scheme.format == "iq1_s" || scheme.format == "iq2_xxs" || scheme.format == "tq1_0" ? 108 : 106;
      EXPECT_LE(GroupedMatmul(world, weight).weight_bytes(), source * percent / 100) << scheme << ", " << inputs;
    }
  }
}

TEST(Formats, QuantizingWhilePackingGivesTheValuesThatDequantizeShows) {
  const Team world = init({.pes = 1});
  std::mt19937_64 random(2);
  const Values identity = [] {
    Values values(DType::kFloat32, {300, 300});
    for (int64_t i = 0; i < 300; ++i) values.set(301 * i, 1);
    return values;
  }();
  // A uniform error of half a step: the largest of 32 normal values is 2.4 deviations, and of 300, 3.1.
  for (const auto& [quantize, error] : {std::pair{Quantization::kInt8, 0.008},
                                        {Quantization::kQ8_0, 0.0065},
                                        {Quantization::kQ4_0, 0.1},
                                        {Quantization::kFp8, 0.03}}) {
    for (const DType type : kFloats) {
      const Values stored = Values::random(type, {1, 300, 20}, random);
      const Weight weight{stored.view().transposed()};
      Values values(DType::kFloat32, {1, 20, 300});
      dequantize(values.view(), weight, quantize);
      EXPECT_THAT(relative_error(values, stored.transposed()),
                  testing::AllOf(testing::Gt(error / 2), testing::Lt(error)));
      Values out(DType::kFloat32, {300, 20});
      GroupedMatmul(world, weight, {quantize}).forward(out.view(), identity.view(), std::vector<int64_t>{0, 300});
      EXPECT_LT(relative_error(out, values.transposed()), 0x1p-22);
    }
  }
}

TEST(Formats, AGlobalScaleOutlivesQuantizing) {
  const Team world = init({.pes = 1});
  const std::vector<float> ones(32, 1);
  const float hundred = 100;
  const Weight weight{.data = {ones.data(), {1, 1, 32}}, .format = "f32", .global_scale = {&hundred, {1}}};
  for (const Quantization quantize :
       {Quantization::kInt8, Quantization::kQ8_0, Quantization::kQ4_0, Quantization::kFp8}) {
    float out = 0;
    GroupedMatmul(world, weight, {quantize})
        .forward({&out, {1, 1}}, {ones.data(), {1, 32}}, std::vector<int64_t>{0, 1});
    EXPECT_NEAR(out, 3200, 3200 * 0x1p-11);  // An fp16 scale.
  }
}

TEST(Formats, ANaNCodeIsOneValue) {
  std::vector<std::uint8_t> codes(32, 0x38);
  codes[5] = 0x7f;
  const float two = 2;
  std::vector<float> values(32);
  dequantize({values.data(), {1, 32}}, {{codes.data(), {1, 32}}, {&two, {1}}, "fp8"});
  EXPECT_TRUE(std::isnan(values[5]));
  EXPECT_EQ(std::ranges::count(values, 2), 31);
}

TEST(Formats, AMatrixWithoutInputsGivesItsBias) {
  const Team world = init({.pes = 1});
  const std::vector<float> numbers = {1, 2, 3};
  const Weight weight{.data = {nullptr, DType::kUInt8, {3, 0}}, .scales = numbers, .format = "fp8", .bias = numbers};
  std::vector<float> out(3);
  matmul_all_reduce(world, {out.data(), {1, 3}}, {nullptr, DType::kFloat32, {1, 0}},
                    PackedMatrix::from_weight(world, weight));
  EXPECT_EQ(out, numbers);
}

TEST(Formats, PerChannelInt8MixesWithOthers) {
  const Model integers({2, 40, 24, DType::kFloat32}, true);
  const Model floats({2, 40, 24, DType::kFloat32}, false);
  const Team world = init({.pes = 1});
  const Tokens tokens = floats.tokens(9, 2);
  const auto as_floats = [](const Values& codes, const Values& scales) {
    Values values(DType::kFloat32, codes.view().shape());
    dequantize(values.view(), {codes.view(), scales.view()});
    return values;
  };
  for (const bool first : {false, true}) {
    Model exact = floats;
    MoeWeights weights{{floats.gate_up.view()}, {floats.down.view()}};
    if (first) {
      weights.gate_up = {integers.gate_up.view(), integers.gate_up_scales.view()};
      exact.gate_up = as_floats(integers.gate_up, integers.gate_up_scales);
    } else {
      weights.down = {integers.down.view(), integers.down_scales.view()};
      exact.down = as_floats(integers.down, integers.down_scales);
    }
    MoeLayer layer(world, floats.config, weights);
    EXPECT_THAT(relative_error(forward(layer, tokens), exact.reference(tokens)),
                testing::AllOf(testing::Gt(1e-3), testing::Lt(0.02)));
  }
}

TEST(Formats, TheCallersFloatingPointModeChangesNothingAndIsKept) {
  const CodedModel model({2, 64, 32, DType::kFloat32}, {}, {"q4_0"}, {"q8_0"}, false, false, std::mt19937_64(3));
  const Tokens tokens = model.tokens(40, 2);
  for (const int threads : {1, 2}) {
    MoeLayer layer = model.whole_layer(init({.pes = 1, .threads = threads}));
    const Values usual = forward(layer, tokens);
    MoeLayer fresh = model.whole_layer(init({.pes = 1, .threads = threads}));
    std::fesetround(FE_UPWARD);
    const Values upward = forward(fresh, tokens);
    const volatile float tiny = 0x1p-40F;
    const volatile float sum = 1 + tiny;
    std::fesetround(FE_TONEAREST);
    EXPECT_EQ(upward.bytes(), usual.bytes());
    EXPECT_GT(sum, 1);
  }
}

TEST(Formats, TheGroupedProductBetweenDispatchAndCombineIsTheLayer) {
  MoeConfig config{5, 70, 40, DType::kFloat32};
  config.activation = Activation::kReluSquared;
  config.quantize_activations = true;
  const CodedModel model(config, {}, {"q4_k"}, {"int4", 4, 16, DType::kFloat16, 0, true, true}, true, false,
                         std::mt19937_64(4));
  run_threads(2, [&](Team& world) {
    const Tokens tokens = model.tokens(world.pe() == 0 ? 500 : 3, 2);
    const std::vector<int64_t> mine = local_experts(world, 5);
    const auto load = [&](const RandomWeight& stack) {
      return GroupedMatmul::load(world, std::ssize(mine), [&](int64_t i) { return stack.matrix(mine[i]); },
                                 {.quantize_activations = true});
    };
    Dispatcher dispatcher(world, {5, model.config.hidden_size, DType::kFloat32});
    const Dispatched arrived = dispatcher.dispatch(tokens.x.view(), tokens.id_view());
    Values middle(DType::kFloat32, {arrived.tokens.size(0), 40});
    load(model.up).forward(middle.view(), arrived.tokens, arrived.expert_offsets);
    for (int64_t i = 0; i < middle.count(); ++i) middle.set(i, middle[i] > 0 ? middle[i] * middle[i] : 0);
    load(model.down).forward(arrived.tokens, middle.view(), arrived.expert_offsets);
    Values out = tokens.x;
    dispatcher.combine(out.view(), arrived.tokens, tokens.weights.view());
    MoeLayer layer = model.loaded_layer(world);
    EXPECT_EQ(out.bytes(), forward(layer, tokens).bytes());
  });
}

TEST(Formats, FusedMatmulsGiveTheBitsOfTheLocalProduct) {
  int64_t turn = 0;
  check_property(static_cast<int>(all_schemes().size()), [&] {
    const Scheme scheme = all_schemes()[turn++ % all_schemes().size()];
    std::mt19937_64 random(draw(0, 999));
    const int64_t rows = draw(1, 20);
    const int64_t columns = draw(1, 200);
    const RandomWeight b(scheme, {1, columns, scheme.inputs_from(draw(1, 300))}, random, true);
    const Values a = Values::random(kFloats[draw(0, 2)], {rows, b.weight().inputs}, random);
    const bool quantized = draw(0, 1) == 1;
    Values local(DType::kFloat32, {rows, columns});
    GroupedMatmul(init({.pes = 1}), b.weight(), {.quantize_activations = quantized})
        .forward(local.view(), a.view(), std::vector<int64_t>{0, rows});
    std::atomic<int64_t> wrong = 0;
    const auto body = [&](Team& world) {
      const PackedMatrix packed = PackedMatrix::from_weight(world, b.matrix(0), {.quantize_activations = quantized});
      Values sum(DType::kFloat32, {rows, columns});
      Values stacked(DType::kFloat32, {2 * rows, columns});
      matmul_all_reduce(world, sum.view(), a.view(), packed);
      all_gather_matmul(world, stacked.view(), a.view(), packed);
      for (int64_t i = 0; i < stacked.count(); ++i) {
        const int64_t j = i % local.count();
        wrong += sum[j] != 2 * local[j] || stacked[i] != local[j] ? 1 : 0;
      }
    };
    run_threads(2, body, {.workspace_bytes = draw_from<int64_t>({9000, 1 << 26})});
    RC_ASSERT(wrong == 0);
  });
}

}  // namespace
}  // namespace symfuse::test
