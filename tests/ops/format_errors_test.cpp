#include "ops/coded_model.h"
#include "support/jobs.h"

namespace symfuse::test {
namespace {

/// Zeros of any shape.
ConstTensorView zeros(DType type, const Dims& shape) {
  static const std::vector<int64_t> memory(1 << 16);
  return {memory.data(), type, shape};
}

ConstTensorView bytes(const Dims& shape) { return zeros(DType::kUInt8, shape); }
ConstTensorView floats(const Dims& shape) { return zeros(DType::kFloat32, shape); }

const MoeConfig kWide{2, 256, 64, DType::kFloat32};

TEST(FormatErrors, ABadWeightOnOnePeIsNamedOnAll) {
  run_job(2, [](Team& world) {
    const MoeWeights good{{.data = bytes({1, 128, 144}), .format = "q4_k"},
                          {.data = bytes({1, 256, 68}), .format = "q8_0"}};
    const auto refused = [&](const Weight& down, const std::string& phrase) {
      expect_error(
          [&] {
            MoeLayer(world, kWide, {good.gate_up, world.pe() == 1 ? down : good.down});
          },
          ErrorCode::kInvalidArgument, 1, {phrase});
    };
    refused({.data = bytes({1, 256, 68}), .format = "Q8_0"}, "down has the format 'Q8_0', expected one of q8_0, q4_0");
    refused({bytes({1, 256, 68})}, "down is uint8, expected fp32, fp16, bf16 or int8, or a format");
    refused({.data = bytes({1, 256, 36}), .format = "q8_0"},
            "down has shape [1, 256, 36], expected [1, 256, 68]: a row of 64 inputs is 2 q8_0 blocks of 34 bytes");
    refused({.data = bytes({1, 256, 144}), .format = "q4_k"}, "down has 64 inputs, expected whole q4_k blocks of 256");
    refused({.data = bytes({1, 68, 256}).transposed(), .format = "q8_0"}, "down has a stride of 256");
    refused({bytes({1, 256, 68}), floats({1, 256}), "q8_0"}, "down.scales is given, which q8_0 does not take");
    refused({.data = bytes({1, 256, 68}), .format = "q8_0", .bias = floats({256})},
            "down.bias has shape [256], expected [1, 256]");
    refused({.data = bytes({1, 256, 64}), .format = "fp8"}, "down.scales is missing");
    refused({bytes({1, 256, 64}), floats({1, 2, 2}), "fp8"}, "so down.group_size must say");
    refused({bytes({1, 256, 64}), floats({1, 2, 2}), "fp8", 128, 128},
            "down.scales has shape [1, 2, 2], expected [1, 2, 1]");
    refused({bytes({1, 256, 64}), floats({1, 256, 8}), "fp8", 8}, "down.group_size is 8, expected a multiple of 16");
    refused({bytes({1, 256, 32}), floats({1, 256, 2}), "mxfp4"}, "down.scales is fp32, expected uint8");
    refused({bytes({1, 256, 32}), bytes({1, 256, 2}), "nvfp4"},
            "down.scales has shape [1, 256, 2], expected [1, 256, 4]");
    refused({bytes({1, 256, 64}), floats({1, 256}), "int4"}, "expected [1, 256, 32]: 64 inputs of 4 bits in uint8");
    refused({zeros(DType::kInt8, {1, 256, 32}), floats({1, 256}), "int4"},
            "down is int8, expected uint8 or int32 for int4");

    const Weight int4{bytes({1, 256, 32}), floats({1, 256, 2}), "int4", 32};
    const auto with = [&](ConstTensorView Weight::*part, const ConstTensorView& view) {
      Weight weight = int4;
      weight.*part = view;
      return weight;
    };
    const std::int32_t seventeen = 17;
    refused(with(&Weight::zero_points, bytes({1, 32, 2})),
            "down.zero_points has shape [1, 32, 2], expected [1, 256, 2]");
    refused(with(&Weight::zero_points, {&seventeen, {1, 256, 2}, {0, 0, 0}}),
            "down.zero_points holds 17, expected 0 to 16");
    refused(with(&Weight::group_index, {&seventeen, {1, 64}, {0, 0}}), "down.group_index holds 17, expected 0 to 1");
    refused(with(&Weight::group_index, zeros(DType::kInt32, {1, 64})), "puts 64 inputs in group 0, expected 32");
    refused(with(&Weight::global_scale, floats({1, 2})), "down.global_scale has shape [1, 2]");

    expect_error(
        [&] {
          MoeLayer(world, kWide, {good.gate_up, world.pe() == 1 ? int4 : good.down});
        },
        ErrorCode::kMismatch, 1, {"down=q8_0", "down=int4"});
    EXPECT_GT(MoeLayer(world, kWide, good).weight_bytes(), 0);
  });
}

TEST(FormatErrors, BadKindsOfExpertsAreNamed) {
  run_job(2, [](Team& world) {
    const MoeWeights joined{{floats({1, 128, 256})}, {floats({1, 256, 64})}};
    const Weight half{floats({1, 64, 256})};
    const auto refused = [&](const std::function<void(MoeConfig&, MoeWeights&)>& spoil, const std::string& phrase,
                             ErrorCode code = ErrorCode::kInvalidArgument) {
      MoeConfig config = kWide;
      MoeWeights weights = joined;
      if (world.pe() == 1) spoil(config, weights);
      expect_error([&] { MoeLayer(world, config, weights); }, code, 1, {phrase});
    };
    refused([&](MoeConfig&, MoeWeights& w) { w.up = half; }, "gate_up is given, and so is gate or up");
    refused([&](MoeConfig&, MoeWeights& w) { w = {.down = w.down, .up = half}; }, "gate has shape []");
    refused([&](MoeConfig&, MoeWeights& w) { w = {{}, w.down, half, half, true}; }, "interleaved is set");
    refused(
        [&](MoeConfig& c, MoeWeights& w) {
          c.arithmetic = Arithmetic::kNarrow;
          w = {{}, w.down, half, {zeros(DType::kInt8, {1, 64, 256}), floats({1, 64})}};
        },
        "gate is floats and up is int8");
    refused([](MoeConfig& c, MoeWeights&) { c.activation = Activation::kReluSquared; }, "have up alone");
    refused([](MoeConfig& c, MoeWeights&) { c.activation = static_cast<Activation>(6); }, "6 is not an activation");
    refused([](MoeConfig& c, MoeWeights&) { c.arithmetic = static_cast<Arithmetic>(2); }, "2 is not an arithmetic");
    refused([](MoeConfig& c, MoeWeights&) { c.arithmetic = Arithmetic::kNarrow; }, "arithmetic=narrow",
            ErrorCode::kMismatch);
    refused([](MoeConfig& c, MoeWeights&) { c.limit = NAN; }, "limit is nan");
    refused([](MoeConfig& c, MoeWeights&) { c.alpha = 2; }, "alpha is given, which silu does not take");
    refused(
        [](MoeConfig&, MoeWeights& w) {
          w.down.bias = floats({1, 256});
        },
        "down=floats + bias", ErrorCode::kMismatch);
    refused([](MoeConfig& c, MoeWeights&) { c.limit = 10; }, "limit=10", ErrorCode::kMismatch);
    refused([](MoeConfig& c, MoeWeights&) { c.activation = Activation::kGelu; }, "activation=gelu",
            ErrorCode::kMismatch);
    refused([](MoeConfig& c, MoeWeights&) { c.weighting = Weighting::kInput; }, "weighting=input",
            ErrorCode::kMismatch);
    refused([](MoeConfig& c, MoeWeights&) { c.quantize_activations = true; }, "activations=true", ErrorCode::kMismatch);
  });
}

TEST(FormatErrors, ALoadersFaultNamesTheExpertOnAllPes) {
  run_job(2, [](Team& world) {
    MoeConfig config = kWide;
    config.num_experts = 4;
    config.quantize = Quantization::kQ4_0;
    const MoeWeights good{{floats({128, 256})}, {floats({256, 64})}};
    const auto refused = [&](int64_t bad, const std::function<Weight()>& down, const std::string& phrase,
                             ErrorCode code = ErrorCode::kInvalidArgument) {
      const auto loader = [&](int64_t expert) { return expert == bad ? MoeWeights{good.gate_up, down()} : good; };
      expect_error([&] { MoeLayer::load(world, config, loader); }, code, 1, {phrase});
    };
    for (const int64_t expert : {2, 3}) {
      refused(
          expert, []() -> Weight { throw std::runtime_error("no such file"); },
          "expert " + std::to_string(expert) + ": no such file", ErrorCode::kAborted);
    }
    refused(
        3,
        [] {
          return Weight{.data = bytes({256, 68}), .format = "q8_0"};
        },
        "expert 3: down is q8_0 + fp16 scales for each 32, and the first expert's is q4_0");
    refused(
        3,
        [] {
          return Weight{.data = floats({256, 64}), .bias = floats({256})};
        },
        "+ bias, and the first expert's");
    const float huge = 1e6;
    refused(
        3,
        [&] {
          return Weight{{&huge, {256, 64}, {0, 0}}};
        },
        "magnitude 1000000 is too large");
    EXPECT_GT(MoeLayer::load(world, config, [&](int64_t) { return MoeWeights(good); }).weight_bytes(), 0);
  });
}

TEST(FormatErrors, BadGroupedProductsAreNamed) {
  const Team world = init({.pes = 1});
  const auto refused = [](const std::function<void()>& call, const std::string& phrase) {
    expect_error(call, ErrorCode::kInvalidArgument, {}, {phrase});
  };
  refused(
      [&] {
        GroupedMatmul(world, {.data = bytes({2, 4, 35}), .format = "q8_0"});
      },
      "weight has rows of 35 bytes, expected whole q8_0 blocks of 34 bytes");
  refused([&] { PackedMatrix::from_weight(world, {floats({2, 4, 8})}); }, "expected 2 axes");
  refused([&] { PackedMatrix(world, zeros(DType::kInt8, {4, 8})); }, "b is int8, which needs scales");
  const GroupedMatmul product(world, {floats({2, 4, 8})});
  Values out(DType::kFloat32, {3, 4});
  refused([&] { dequantize(out.view(), {{out.at(3), DType::kFloat16, {3, 4}}}); }, "out and weight share memory");
  const auto with = [&](const std::vector<int64_t>& offsets) {
    return [&, offsets] { product.forward(out.view(), floats({3, 8}), offsets); };
  };
  refused(with({0, 3}), "expert_offsets has 2 entries, expected 3");
  refused(with({0, 1, 4}), "run from 0 to 4, expected 0 to 3");
  refused(with({0, 5, 3}), "fall from 5 to 3");
  refused([&] { product.forward(out.view(), floats({3, 7}), std::vector<int64_t>{0, 0, 3}); }, "rows has shape [3, 7]");
}

}  // namespace
}  // namespace symfuse::test
