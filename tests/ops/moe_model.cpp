#include "ops/moe_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace symfuse::test {
namespace {

using Row = std::vector<float>;

float round11(float value) {
  int exponent = 0;
  const float fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, 11)), exponent - 11);
}

/// Quantizes `row` in place, and returns the scale.
float quantize(Row& row) {
  float largest = 0;
  for (const float value : row) largest = std::max(largest, std::abs(value));
  const float scale = largest == 0 ? 1 : largest / 127;
  for (float& value : row) value = std::nearbyint(value / scale);
  return scale;
}

Row project(Row x, const Values& matrices, const Values& scales, int64_t expert, bool first) {
  const bool int8 = matrices.type() == DType::kInt8;
  const float scale = int8 ? quantize(x) : 1;
  Row result(matrices.size(1));
  for (int64_t j = 0; j < std::ssize(result); ++j) {
    const int64_t column = expert * matrices.size(1) + j;
    double sum = 0;
    for (int64_t k = 0; k < std::ssize(x); ++k) sum += double{x[k]} * matrices[column * matrices.size(2) + k];
    result[j] = static_cast<float>(sum);
    if (int8) result[j] = (first ? round11(result[j] * scales[column]) : result[j] * scales[column]) * scale;
  }
  return result;
}

}  // namespace

Tokens Tokens::slice(int64_t first, int64_t count) const {
  std::vector<int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return {x.take(rows), {ids.begin() + first * slots(), ids.begin() + (first + count) * slots()}, weights.take(rows)};
}

Model::Model(const MoeConfig& config, bool int8, std::uint64_t seed) : config(config) {
  this->config.arithmetic = Arithmetic::kNarrow;
  std::mt19937_64 random(seed);
  const auto make = [&](Values& matrices, Values& scales, int64_t outputs, int64_t inputs) {
    const float deviation = 1 / std::sqrt(static_cast<float>(inputs));
    matrices =
        Values::random(int8 ? DType::kInt8 : config.dtype, {config.num_experts, outputs, inputs}, random, deviation);
    scales = Values::random(DType::kFloat32, {config.num_experts, outputs}, random, deviation / 74);
  };
  make(gate_up, gate_up_scales, 2 * config.intermediate_size, config.hidden_size);
  make(down, down_scales, config.hidden_size, config.intermediate_size);
}

Tokens Model::tokens(int64_t count, int64_t slots, std::uint64_t seed) const {
  std::mt19937_64 random(seed);
  Tokens tokens{Values::random(config.dtype, {count, config.hidden_size}, random), std::vector<int64_t>(count * slots),
                Values::random(DType::kFloat32, {count, slots}, random)};
  for (int64_t& id : tokens.ids) id = static_cast<int64_t>(random() % (config.num_experts + 1)) - 1;
  return tokens;
}

MoeLayer Model::layer(const Team& team, const Placement& placement) const {
  MoeConfig placed = config;
  placed.placement = placement;
  const std::vector<int64_t> mine = local_experts(team, config.num_experts, placement);
  if (mine.empty()) return {team, placed, {}};
  const Values parts[] = {gate_up.take(mine), gate_up_scales.take(mine), down.take(mine), down_scales.take(mine)};
  if (gate_up.type() != DType::kInt8) return {team, placed, {{parts[0].view()}, {parts[2].view()}}};
  return {team, placed, {{parts[0].view(), parts[1].view()}, {parts[2].view(), parts[3].view()}}};
}

Values Model::run(const Tokens& tokens, const Spread& spread) const {
  Values out(config.dtype, {tokens.count(), config.hidden_size});
  const auto body = [&](Team& world) {
    const int64_t first = std::accumulate(spread.tokens.begin(), spread.tokens.begin() + world.pe(), int64_t{0});
    MoeLayer moe = layer(world, spread.placement);
    const Values mine = forward(moe, tokens.slice(first, spread.tokens[world.pe()]), {.capacity = spread.capacity});
    std::copy(mine.bytes().begin(), mine.bytes().end(), out.at(first * config.hidden_size));
  };
  run_threads(static_cast<int>(spread.tokens.size()), body, spread.options);
  return out;
}

Values Model::reference(const Tokens& tokens) const {
  const int64_t width = config.hidden_size;
  Values out(config.dtype, {tokens.count(), width});
  for (int64_t token = 0; token < tokens.count(); ++token) {
    Row x(width);
    for (int64_t k = 0; k < width; ++k) x[k] = tokens.x[token * width + k];
    Row sum(width);
    for (int64_t slot = token * tokens.slots(); slot < (token + 1) * tokens.slots(); ++slot) {
      if (tokens.ids[slot] < 0) continue;
      const Row h = project(x, gate_up, gate_up_scales, tokens.ids[slot], true);
      Row g(config.intermediate_size);
      for (std::size_t i = 0; i < g.size(); ++i) {
        g[i] = static_cast<float>(h[i] / (1 + std::exp(-double{h[i]})) * h[g.size() + i]);
        if (gate_up.type() != DType::kInt8) g[i] = Values::round_to(config.dtype, g[i]);
      }
      const Row y = project(g, down, down_scales, tokens.ids[slot], false);
      for (int64_t k = 0; k < width; ++k) sum[k] += tokens.weights[slot] * Values::round_to(config.dtype, y[k]);
    }
    for (int64_t k = 0; k < width; ++k) out.set(token * width + k, sum[k]);
  }
  return out;
}

Values forward(MoeLayer& layer, const Tokens& tokens, const MoeOptions& options) {
  Values out(tokens.x.type(), tokens.x.view().shape());
  out.fill(NAN);
  layer.forward(out.view(), tokens.x.view(), tokens.id_view(), tokens.weights.view(), options);
  return out;
}

double relative_error(const Values& got, const Values& want) {
  double error = 0;
  double size = 0;
  for (int64_t i = 0; i < want.count(); ++i) {
    error += std::pow(double{got[i]} - want[i], 2);
    size += std::pow(double{want[i]}, 2);
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

}  // namespace symfuse::test
