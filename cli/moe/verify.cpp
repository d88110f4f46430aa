#include "moe/verify.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <set>

#include <fmt/core.h>

#include "moe/formats.h"

namespace symfuse::cli {
namespace {

using Row = std::vector<double>;

Row row_of(const Array& array, int64_t index) {
  Row row(array.view().size(1));
  read_values(row, array.data<void>(), array.dtype(), index * std::ssize(row));
  return row;
}

/// One expert's matrix, as floats or as int8. One in a format is dequantized.
class Matrix {
 public:
  Matrix(const MoeInputs::Matrices& stack, int64_t expert) : transposed_(stack.transposed) {
    const Weight weight = stack.weight(expert);
    if (weight.format.empty()) {
      values_ = transposed_ ? weight.data : weight.data.transposed();
      scales_ = static_cast<const float*>(weight.scales.data());
    } else {
      dequantized_ = Array(DType::kFloat32, shape_of(weight));
      dequantize(dequantized_.view(), weight);
      values_ = dequantized_.view();
    }
  }

  /// It reads the matrix in the order that it is stored, and leaves out int8's scales.
  Row times(const Row& x) const {
    Row result(values_.size(transposed_ ? 0 : 1));
    Row line(values_.size(1));
    for (int64_t i = 0; i < values_.size(0); ++i) {
      read_values(line, values_.data(), values_.dtype(), i * values_.stride(0));
      if (transposed_) {
        result[i] = std::inner_product(line.begin(), line.end(), x.begin(), 0.0);
      } else {
        for (std::size_t j = 0; j < line.size(); ++j) result[j] += x[i] * line[j];
      }
    }
    return result;
  }

  float scale(std::size_t output) const { return scales_[output]; }

 private:
  bool transposed_;
  Array dequantized_;
  ConstTensorView values_;
  const float* scales_ = nullptr;
};

float round11(float value) {
  int exponent = 0;
  const float fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(fraction * 2048), exponent - 11);
}

/// Turns `values` into integers up to 127, in fp32, and returns their scale.
float quantize(std::span<double> values) {
  float largest = 0;
  for (const double value : values)
    largest = std::isnan(value) ? NAN : std::max(largest, std::abs(static_cast<float>(value)));
  const float scale = largest / 127 == 0 ? 1 : largest / 127;
  for (double& value : values) value = std::nearbyint(static_cast<float>(value) / scale);
  return scale;
}

Row multiply_int8_row(Row x, const Matrix& matrix, bool first_product) {
  const float scale = quantize(x);
  Row result = matrix.times(x);
  for (std::size_t j = 0; j < result.size(); ++j) {
    const float scaled = static_cast<float>(result[j]) * matrix.scale(j);
    result[j] = (first_product ? round11(scaled) : scaled) * scale;
  }
  return result;
}

Row multiply_int8_blocks(Row x, const Matrix& matrix) {
  constexpr std::size_t kBlock = 32;
  for (std::size_t first = 0; first < x.size(); first += kBlock) {
    const std::span block = std::span(x).subspan(first, std::min(kBlock, x.size() - first));
    const float scale = quantize(block);
    for (double& value : block) value *= scale;
  }
  return matrix.times(x);
}

struct Expert {
  Matrix gate_up;
  Matrix down;
};

std::vector<float> apply_expert(const Row& x, const MoeFlags& flags, const Expert& expert) {
  const Encoding encoding = encoding_of(flags);
  const auto multiply = [&](const Row& row, const Matrix& matrix) {
    if (encoding == Encoding::kInt8Rows) return multiply_int8_row(row, matrix, &matrix == &expert.gate_up);
    return encoding == Encoding::kInt8Blocks ? multiply_int8_blocks(row, matrix) : matrix.times(row);
  };
  const Row h = multiply(x, expert.gate_up);
  const DType intermediate_type = encoding == Encoding::kFloats ? flags.dtype() : DType::kFloat32;
  Row g(flags.intermediate);
  for (std::size_t i = 0; i < g.size(); ++i)
    g[i] = round_to(intermediate_type, h[i] / (1 + std::exp(-h[i])) * h[g.size() + i]);
  const Row y = multiply(g, expert.down);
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
  const int64_t experts_per_group = flags.experts_per_pe * flags.placement().group_size(self.world().size());
  std::vector<int64_t> served(self.world().size());
  for (const std::size_t slot : queue) {
    if (ids[slot] >= 0 && ++served[ids[slot] / experts_per_group] > flags.max_rows) ids[slot] = -1;
  }
  return ids;
}

/// About a second's work for each PE.
std::vector<int64_t> sample_tokens(const MoeFlags& flags, int pes) {
  const auto experts = static_cast<double>(std::min(flags.top_k, flags.experts_per_pe * pes));
  const double cost = experts * static_cast<double>(flags.hidden) * (3 * static_cast<double>(flags.intermediate) + 64);
  return evenly_spaced(flags.tokens, std::min(7.5e8 / cost, 1e7 / static_cast<double>(flags.top_k * flags.hidden)));
}

/// The right output for this PE's `tokens`. Each PE applies the experts that it made or read to all PEs' samples.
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

  std::map<int64_t, std::set<std::pair<int, int64_t>>> visitors;  // Of each of this PE's experts: PE and sample.
  for (int pe = 0; pe < world.size(); ++pe) {
    for (int64_t i = 0; i < samples; ++i) {
      for (const std::int32_t id : slots_of(pe, i)) {
        if (id >= 0 && id / flags.experts_per_pe == world.pe()) visitors[id].emplace(pe, i);
      }
    }
  }
  Row token(width);
  for (const auto& [id, sampled] : visitors) {
    const int64_t local = id % flags.experts_per_pe;
    self.progress(fmt::format("checking expert {} of {}", local + 1, flags.experts_per_pe));
    const Expert expert{{inputs.gate_up, local}, {inputs.down, local}};
    for (const auto& [pe, i] : sampled) {
      world.get(token, x.slice(i * width, width), pe);
      const std::vector<float> result = apply_expert(token, flags, expert);
      for (int64_t slot = 0; slot < flags.top_k; ++slot) {
        if (slots_of(pe, i)[slot] == id) world.put(y.slice((i * flags.top_k + slot) * width, width), result, pe);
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

/// Of the relative error.
struct Limits {
  double whole;
  double token;
};

Limits limits_for(const MoeFlags& flags, std::size_t tokens) {
  const DType type = flags.dtype();
  const Limits rounding = type == DType::kBFloat16  ? Limits{8e-3, 2e-2}
                          : type == DType::kFloat16 ? Limits{1e-3, 1e-2}
                                                    : Limits{1e-4, 1e-3};
  if (encoding_of(flags) == Encoding::kFloats || flags.type_is_int8()) return rounding;
  // The check quantizes as the layer does, but an intermediate value within fp32's error of a tie may go to the other
  // code. That moves its row by one step: at most 1/127 of the row's norm, and less as longer rows make ties likelier.
  // So the whole may have a full step in one token and in a hundredth of the others, and a token may have two.
  constexpr double kStep = 1.0 / 127;
  const double share = std::min(1.0, 0.01 + 1 / static_cast<double>(std::max<std::size_t>(tokens, 1)));
  return {std::hypot(rounding.whole, kStep * std::sqrt(share)), std::hypot(rounding.token, 2 * kStep)};
}

Report::Check judge(const std::vector<Distance>& tokens, const MoeFlags& flags, const std::string& against) {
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
  const Limits limits = limits_for(flags, tokens.size());
  return {whole <= limits.whole && worst <= limits.token, whole,
          fmt::format("{:.1e} in all, {:.1e} in the worst token (limits {:.1e}, {:.1e}), against {}", whole, worst,
                      limits.whole, limits.token, against)};
}

}  // namespace

Report::Check verify_moe(const Pe& self, const MoeFlags& flags, const MoeInputs& inputs, const Array& out,
                         const std::optional<Array>& golden) {
  const int pes = self.world().size();
  std::vector<Distance> mine;
  if (self.all_have(golden.has_value())) {
    for (int64_t token = 0; token < flags.tokens; ++token)
      mine.push_back(distance(row_of(out, token), row_of(*golden, token)));
    return judge(self.all_gather<Distance>(mine), flags, "the golden files");
  }
  const std::vector<int64_t> tokens = sample_tokens(flags, pes);
  const std::vector<Row> expected = recompute(self, flags, inputs, tokens);
  for (std::size_t i = 0; i < tokens.size(); ++i) mine.push_back(distance(row_of(out, tokens[i]), expected[i]));
  return judge(self.all_gather<Distance>(mine), flags,
               fmt::format("fp64 on {} of {} tokens", std::ssize(tokens) * pes, flags.tokens * pes));
}

}  // namespace symfuse::cli
