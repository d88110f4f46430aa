#include "ops/moe/projections.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/errors.h"
#include "ops/checks.h"
#include "ops/moe/check.h"
#include "runtime/gpu/devices.h"

namespace symfuse::detail {
namespace {

/// Up's rows follow the gate's, both in the whole matrix and in a PE's part of it.
void check_joined_slices(std::string_view name, const Weight& weight, Range own, int64_t outputs) {
  const int64_t group = weight.group_outputs;
  require(
      group <= 1 || own.count == outputs || (own.count % group == 0 && outputs % group == 0),
      "{}.group_outputs is {}, but this PE has {} of {} rows of gate and of up, so they would share a group: repeat "
      "the scales for groups of {}",
      name, group, own.count, outputs, std::gcd(group, std::gcd(own.count, outputs)));
}

}  // namespace

Projections check_weights(const MoeConfig& config, const ExpertMap& map, const MoeWeights& weights,
                          std::optional<int64_t> experts, Device device) {
  const bool joined = is_given(weights.gate_up);
  const bool apart = is_given(weights.gate) || is_given(weights.up);
  if (experts == 0 && !joined && !apart && !is_given(weights.down)) return {};
  require(!joined || !apart, "gate_up is given, and so is gate or up");
  require(!weights.interleaved || !apart, "interleaved is set, which only a joined gate_up can be");
  // `matrices` are joined in the weight, one after the other or `interleaved`, and this is the one at `index`.
  const auto check = [&](std::string_view name, const Weight& weight, int64_t outputs, int64_t inputs,
                         int64_t matrices = 1, int64_t index = 0) {
    Range own = map.slice(outputs);
    if (weights.only_local_rows) {
      const int64_t step = weights.interleaved ? matrices : 1;
      check_groups_of_slice(name, weight, {own.first * step, own.count * step});
      if (matrices > 1 && !weights.interleaved) check_joined_slices(name, weight, own, outputs);
      own.first = 0;
      outputs = own.count;
    }
    const Outputs read = weights.interleaved ? Outputs{own.first * matrices + index, matrices, own.count}
                                             : Outputs{index * outputs + own.first, 1, own.count};
    return Stack(weight, {name, experts, matrices * outputs, inputs, config.quantize, config.arithmetic, config.dtype,
                          device, read});
  };
  const int64_t hidden = config.hidden_size;
  const int64_t intermediate = config.intermediate_size;

  Projections projections;
  if (!is_gated(config.activation)) {
    require(!joined && !is_given(weights.gate), "{} is given, but experts with this activation have up alone",
            joined ? "gate_up" : "gate");
    projections.push_back(check("up", weights.up, intermediate, hidden));
  } else if (apart) {
    projections.push_back(check("gate", weights.gate, intermediate, hidden));
    projections.push_back(check("up", weights.up, intermediate, hidden));
    const Stack& gate = projections[0];
    const Stack& up = projections[1];
    require(
        (gate.row_type == DType::kInt8) == (up.row_type == DType::kInt8),
        "gate is {} and up is {}: they take the same tokens, so in the narrow arithmetic both or neither must be int8",
        gate.format->info.name, up.format->info.name);
  } else {
    for (const int64_t index : {0, 1})
      projections.push_back(check("gate_up", weights.gate_up, intermediate, hidden, 2, index));
  }
  projections.push_back(check("down", weights.down, hidden, intermediate));
  return projections;
}

ExpertKinds::ExpertKinds(const Projections& projections) {
  for (const Stack& stack : projections) entries.at(count++) = WeightKind(stack);
}

PackedProjections::PackedProjections(const MoeConfig& config, const ExpertMap& map, bool has_gate)
    : config_(config), map_(map) {
  require(has_gate == is_gated(config.activation), "experts with the activation {} have {} gate",
          activation_name(config.activation), has_gate ? "no" : "a");
}

void PackedProjections::add(std::string_view name, PackedWeights stack, WeightKind kind,
                            const PackedExperts::Projection& given) {
  const bool is_down = kinds.count == (is_gated(config_.activation) ? 2 : 1);
  const StackPlan& plan = stack.plan();
  const Dims shape{plan.matrices, plan.outputs, plan.inputs};
  const Dims wanted{std::ssize(map_.mine), map_.slice(is_down ? config_.hidden_size : config_.intermediate_size).count,
                    is_down ? config_.intermediate_size : config_.hidden_size};
  require(shape == wanted, "{} has shape {}, expected {}", name, to_string(shape), to_string(wanted));
  require(plan.quantize_activations == config_.quantize_activations,
          "{} was packed with quantize_activations {}, and the layer has {}", name, plan.quantize_activations,
          config_.quantize_activations);
  const auto is_int8 = [](const PackedWeights& each) { return each.encoding() == Encoding::kInt8Row; };
  require(is_down || stacks.empty() || is_int8(stacks[0]) == is_int8(stack),
          "gate and up take the same tokens, so in the narrow arithmetic both or neither must be int8");
  require(given.factors.empty() || std::ssize(given.factors) == plan.matrices, "{} has {} factors for {} experts", name,
          given.factors.size(), plan.matrices);
  for (const float& factor : given.factors)
    require(std::isfinite(factor), "{}.factors[{}] is {}", name, &factor - given.factors.data(), factor);
  stack.add_factors(given.factors);
  if (const ConstTensorView& bias = given.bias; bias.data() != nullptr || bias.rank() > 0) {
    const std::string bias_name = fmt::format("{}.bias", name);
    require(!kind.kind.biased, "{} is given, but the stack was packed with one", bias_name);
    check_shape(bias_name, bias, {plan.matrices, plan.outputs});
    check_compute_float(bias_name, bias.dtype());
    check_resident(bias_name, bias, {});
    stack.add_bias(name, grid_of(bias));
    kind.kind.biased = true;
  }
  stacks.push_back(std::move(stack));
  kinds.entries.at(kinds.count++) = kind;
}

void check_like_first(const Stack& stack, const WeightKind& first) {
  const WeightKind kind(stack);
  require(kind == first, "{} is {}, and the first expert's is {}", stack.expected.name, to_string(kind),
          to_string(first));
}

void about_expert(int64_t expert, FunctionRef<void()> step) {
  try {
    step();
  } catch (...) {
    const Error error = current_error();
    fail(error.code(), "expert {}: {}", expert, error.what());
  }
}

}  // namespace symfuse::detail
