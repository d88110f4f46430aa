#pragma once

#include <optional>

#include "ops/moe_model.h"
#include "support/activations.h"
#include "support/weights.h"

namespace symfuse::test {

/// A whole layer with a format for each matrix, and its definition in fp64.
struct CodedModel {
  /// Without a scheme for `gate`, it is joined to up, interleaved or not. The sizes of `wanted` grow to whole blocks.
  CodedModel(const MoeConfig& wanted, const std::optional<Scheme>& gate_scheme, const Scheme& up_scheme,
             const Scheme& down_scheme, bool biased, bool interleaved, std::mt19937_64 random)
      : config(fit(wanted, gate_scheme.value_or(up_scheme), up_scheme, down_scheme)),
        joined(!gate_scheme && is_gated()),
        interleaved(joined && interleaved),
        up(up_scheme, {config.num_experts, (joined ? 2 : 1) * config.intermediate_size, config.hidden_size}, random,
           biased),
        down(down_scheme, {config.num_experts, config.hidden_size, config.intermediate_size}, random, biased) {
    if (gate_scheme && is_gated()) gate.emplace(*gate_scheme, up.values().view().shape(), random, biased);
  }

  bool is_gated() const { return config.activation != Activation::kReluSquared; }

  Tokens tokens(int64_t count, int64_t slots) const {
    return Model({config.num_experts, config.hidden_size, 1, config.dtype}, false).tokens(count, slots);
  }

  /// What `part` makes of each matrix.
  template <class Part>
  MoeWeights weights(Part part) const {
    if (joined) return {.gate_up = part(up), .down = part(down), .interleaved = interleaved};
    return {.down = part(down), .gate = gate ? part(*gate) : Weight{}, .up = part(up)};
  }

  /// For a team of one.
  MoeLayer whole_layer(const Team& team) const {
    return {team, config, weights([](const RandomWeight& stack) { return stack.weight(); })};
  }

  MoeLayer loaded_layer(const Team& team, const Placement& placement = {}) const {
    MoeConfig placed = config;
    placed.placement = placement;
    return MoeLayer::load(team, placed, [&](int64_t expert) {
      return weights([&](const RandomWeight& stack) { return stack.matrix(expert); });
    });
  }

  /// With float activations, and nothing rounded on the way.
  Values reference(const Tokens& tokens) const {
    const int64_t width = config.hidden_size;
    const bool on_input = config.weighting == Weighting::kInput;
    Values out(DType::kFloat32, {tokens.count(), width});
    for (int64_t slot = 0; slot < tokens.count() * tokens.slots(); ++slot) {
      if (tokens.ids[slot] < 0) continue;
      const int64_t first = slot / tokens.slots() * width;
      std::vector<double> x(width);
      for (int64_t k = 0; k < width; ++k) x[k] = double{tokens.x[first + k]} * (on_input ? tokens.weights[slot] : 1);
      const std::vector<double> y = expert(tokens.ids[slot], x);
      for (int64_t k = 0; k < width; ++k)
        out.set(first + k, static_cast<float>(out[first + k] + y[k] * (on_input ? 1 : tokens.weights[slot])));
    }
    return out;
  }

  MoeConfig config;
  bool joined;
  bool interleaved;
  RandomWeight up;
  RandomWeight down;
  std::optional<RandomWeight> gate;

 private:
  static MoeConfig fit(MoeConfig config, const Scheme& gate, const Scheme& up, const Scheme& down) {
    config.hidden_size = gate.inputs_from(up.inputs_from(config.hidden_size));
    config.intermediate_size = down.inputs_from(config.intermediate_size);
    return config;
  }

  std::vector<double> expert(int64_t id, const std::vector<double>& x) const {
    const int64_t width = config.intermediate_size;
    const double limit = config.limit.value_or(config.activation == Activation::kGptOss ? 7 : INFINITY);
    std::vector<double> middle(width);
    for (int64_t i = 0; i < width; ++i) {
      const double g = gate ? gate->times(id, i, x) : up.times(id, interleaved ? 2 * i : i, x);
      const double u = up.times(id, interleaved ? 2 * i + 1 : joined ? width + i : i, x);
      middle[i] = activation(config.activation, g, u, limit, config.alpha.value_or(1.702F));
    }
    std::vector<double> y(config.hidden_size);
    for (int64_t k = 0; k < config.hidden_size; ++k) y[k] = down.times(id, k, middle);
    return y;
  }
};

}  // namespace symfuse::test
