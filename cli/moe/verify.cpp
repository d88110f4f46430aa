#include "moe/verify.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include <fmt/core.h>

namespace symfuse::cli {
namespace {

using Row = std::vector<double>;

Row row_of(const Array& array, int64_t index) {
  Row row(array.view().size(1));
  read_values(row, array.data<void>(), array.dtype(), index * std::ssize(row));
  return row;
}

/// `x` times one expert's matrix, read in the order that it is stored.
Row multiply(const Row& x, const MoeInputs::Matrices& matrices, int64_t expert) {
  const TensorView& view = matrices.data.view();
  Row result(view.size(matrices.transposed ? 1 : 2));
  Row line(view.size(2));
  for (int64_t i = 0; i < view.size(1); ++i) {
    read_values(line, view.data(), view.dtype(), expert * view.stride(0) + i * view.stride(1));
    if (matrices.transposed) {
      result[i] = std::inner_product(line.begin(), line.end(), x.begin(), 0.0);
    } else {
      for (std::size_t j = 0; j < line.size(); ++j) result[j] += x[i] * line[j];
    }
  }
  return result;
}

float round11(float value) {
  int exponent = 0;
  const float fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(fraction * 2048), exponent - 11);
}

Row multiply_int8(Row x, const MoeInputs::Matrices& matrices, int64_t expert, bool first_product) {
  float largest = 0;
  for (const double value : x)
    largest = std::isnan(value) ? NAN : std::max(largest, std::abs(static_cast<float>(value)));
  const float scale = largest / 127 == 0 ? 1 : largest / 127;
  for (double& value : x) value = std::nearbyint(static_cast<float>(value) / scale);
  Row result = multiply(x, matrices, expert);
  const float* column_scales = matrices.scales.data<float>() + expert * std::ssize(result);
  for (std::size_t j = 0; j < result.size(); ++j) {
    const float scaled = static_cast<float>(result[j]) * column_scales[j];
    result[j] = (first_product ? round11(scaled) : scaled) * scale;
  }
  return result;
}

std::vector<float> apply_expert(const Row& x, const MoeFlags& flags, const MoeInputs& inputs, int64_t expert) {
  const Row h = flags.int8() ? multiply_int8(x, inputs.gate_up, expert, true) : multiply(x, inputs.gate_up, expert);
  Row g(flags.intermediate);
  for (std::size_t i = 0; i < g.size(); ++i) {
    g[i] = round_to(flags.int8() ? DType::kFloat32 : flags.dtype(), h[i] / (1 + std::exp(-h[i])) * h[g.size() + i]);
  }
  const Row y = flags.int8() ? multiply_int8(g, inputs.down, expert, false) : multiply(g, inputs.down, expert);
  std::vector<float> rounded(y.size());
  std::transform(y.begin(), y.end(), rounded.begin(), [&](double value) { return round_to(flags.dtype(), value); });
  return rounded;
}

/// The ids of all PEs, [PE][token][slot], with -1 in the slots that --max-rows turns away.
std::vector<std::int32_t> served_ids(const Pe& self, const MoeFlags& flags, const Array& mine) {
  auto ids = self.all_gather<std::int32_t>({mine.data<std::int32_t>(), static_cast<std::size_t>(mine.count())});
  if (flags.max_rows == 0) return ids;
  std::vector<std::size_t> queue(ids.size());
  std::iota(queue.begin(), queue.end(), 0);
  std::stable_sort(queue.begin(), queue.end(), [&](std::size_t a, std::size_t b) { return ids[a] < ids[b]; });
  std::vector<int64_t> served(self.world().size());
  for (const std::size_t slot : queue) {
    if (ids[slot] >= 0 && ++served[ids[slot] / flags.experts_per_pe] > flags.max_rows) ids[slot] = -1;
  }
  return ids;
}

/// About a second's work for each PE.
std::vector<int64_t> sample_tokens(const MoeFlags& flags, int pes) {
  const auto experts = static_cast<double>(std::min(flags.top_k, flags.experts_per_pe * pes));
  const double cost = experts * static_cast<double>(flags.hidden) * (3 * static_cast<double>(flags.intermediate) + 64);
  return evenly_spaced(flags.tokens, std::min(7.5e8 / cost, 1e7 / static_cast<double>(flags.top_k * flags.hidden)));
}

/// The right output for this PE's `tokens`. Each PE applies its own experts to all PEs' samples.
std::vector<Row> recompute(const Pe& self, const MoeFlags& flags, const MoeInputs& inputs,
                           const std::vector<int64_t>& tokens) {
  const Team& world = self.world();
  const auto samples = std::ssize(tokens);
  const int64_t width = flags.hidden;
  const std::vector<std::int32_t> ids = served_ids(self, flags, inputs.expert_ids);
  const auto slots_of = [&](int pe, int64_t i) {
    return std::span(ids).subspan((pe * flags.tokens + tokens[i]) * flags.top_k, flags.top_k);
  };
  const auto x = world.alloc<double>(samples * width);
  const auto y = world.alloc<float>(samples * flags.top_k * width);
  for (int64_t i = 0; i < samples; ++i) std::copy_n(row_of(inputs.x, tokens[i]).begin(), width, &x[i * width]);
  world.barrier();

  Row token(width);
  for (int64_t task = 0; task < samples * world.size(); ++task) {
    if (task % (samples * world.size() / 100 + 1) == 0)
      self.progress(fmt::format("checking token {} of {}", task + 1, samples * world.size()));
    const auto pe = static_cast<int>(task / samples);
    const int64_t i = task % samples;
    world.get(token, x.slice(i * width, width), pe);
    const auto slots = slots_of(pe, i);
    for (auto id = slots.begin(); id != slots.end(); ++id) {
      if (*id < 0 || *id / flags.experts_per_pe != world.pe() || std::find(slots.begin(), id, *id) != id) continue;
      const std::vector<float> result = apply_expert(token, flags, inputs, *id % flags.experts_per_pe);
      for (int64_t slot = 0; slot < flags.top_k; ++slot) {
        if (slots[slot] == *id) world.put(y.slice((i * flags.top_k + slot) * width, width), result, pe);
      }
    }
  }
  world.barrier();

  std::vector<Row> expected(samples, Row(width));
  for (int64_t i = 0; i < samples; ++i) {
    const float* weights = inputs.expert_weights.data<float>() + tokens[i] * flags.top_k;
    const auto slots = slots_of(world.pe(), i);
    for (int64_t j = 0; j < width; ++j) {
      float sum = 0;
      for (int64_t slot = 0; slot < flags.top_k; ++slot) {
        if (slots[slot] >= 0) sum += weights[slot] * y[(i * flags.top_k + slot) * width + j];
      }
      expected[i][j] = round_to(flags.dtype(), sum);
    }
  }
  return expected;
}

/// The squared norms of a token's right output and of its error.
struct Distance {
  double size = 0;
  double error = 0;
};

Distance distance(const Row& got, const Row& want) {
  Distance sums;
  for (std::size_t j = 0; j < got.size(); ++j) {
    if (!std::isfinite(got[j]) && !std::isfinite(want[j])) continue;  // The inputs call for it.
    const double error = got[j] - want[j];
    sums.size += std::isfinite(want[j]) ? want[j] * want[j] : 0;
    sums.error += std::isfinite(error) ? error * error : std::numeric_limits<double>::infinity();
  }
  return sums;
}

Report::Check judge(const std::vector<Distance>& tokens, DType type, const std::string& against) {
  const auto relative = [](double error, double size) { return error == 0 ? 0 : std::sqrt(error / size); };
  Distance total;
  for (const Distance& token : tokens) total = {total.size + token.size, total.error + token.error};
  double worst = 0;
  for (const Distance& token : tokens) {
    // A token counts as at least a tenth of the usual one, or cancellation would look like an error.
    worst = std::max(
        worst, relative(token.error, std::max(token.size, 0.01 * total.size / static_cast<double>(tokens.size()))));
  }
  const double whole = relative(total.error, total.size);
  const double limit = type == DType::kBFloat16 ? 8e-3 : type == DType::kFloat16 ? 1e-3 : 1e-4;
  const double token_limit = type == DType::kBFloat16 ? 2e-2 : 10 * limit;
  return {whole <= limit && worst <= token_limit, whole,
          fmt::format("{:.1e} in all, {:.1e} in the worst token (limits {:.0e}, {:.0e}), against {}", whole, worst,
                      limit, token_limit, against)};
}

}  // namespace

Report::Check verify_moe(const Pe& self, const MoeFlags& flags, const MoeInputs& inputs, const Array& out,
                         const std::optional<Array>& golden) {
  const int pes = self.world().size();
  std::vector<Distance> mine;
  if (self.all_have(golden.has_value())) {
    for (int64_t token = 0; token < flags.tokens; ++token)
      mine.push_back(distance(row_of(out, token), row_of(*golden, token)));
    return judge(self.all_gather<Distance>(mine), flags.dtype(), "the golden files");
  }
  const std::vector<int64_t> tokens = sample_tokens(flags, pes);
  const std::vector<Row> expected = recompute(self, flags, inputs, tokens);
  for (std::size_t i = 0; i < tokens.size(); ++i) mine.push_back(distance(row_of(out, tokens[i]), expected[i]));
  return judge(self.all_gather<Distance>(mine), flags.dtype(),
               fmt::format("fp64 on {} of {} tokens", std::ssize(tokens) * pes, flags.tokens * pes));
}

}  // namespace symfuse::cli
