#include "ops/moe/projections.h"

#include <algorithm>

#include "base/errors.h"

namespace symfuse::detail {

Projections check_weights(const MoeConfig& config, const MoeWeights& weights, std::optional<int64_t> experts,
                          Device device) {
  const bool joined = is_given(weights.gate_up);
  const bool apart = is_given(weights.gate) || is_given(weights.up);
  if (experts == 0 && !joined && !apart && !is_given(weights.down)) return {};
  require(!joined || !apart, "gate_up is given, and so is gate or up");
  require(!weights.interleaved || !apart, "interleaved is set, which only a joined gate_up can be");
  const int64_t hidden = config.hidden_size;
  const int64_t intermediate = config.intermediate_size;
  const auto check = [&](std::string_view name, const Weight& weight, int64_t outputs, int64_t inputs) {
    return Stack(weight, {name, experts, outputs, inputs, config.quantize, config.dtype, device});
  };

  Projections projections;
  if (!is_gated(config.activation)) {
    require(!joined && !is_given(weights.gate), "{} is given, but experts with this activation have up alone",
            joined ? "gate_up" : "gate");
    projections.push_back({check("up", weights.up, intermediate, hidden)});
  } else if (apart) {
    projections.push_back({check("gate", weights.gate, intermediate, hidden)});
    projections.push_back({check("up", weights.up, intermediate, hidden)});
    const Stack& gate = projections[0].stack;
    const Stack& up = projections[1].stack;
    require((gate.row_type == DType::kInt8) == (up.row_type == DType::kInt8),
            "gate is {} and up is {}: they take the same tokens, so both or neither must be int8",
            gate.format->info.name, up.format->info.name);
  } else {
    const Stack both = check("gate_up", weights.gate_up, 2 * intermediate, hidden);
    const int64_t step = weights.interleaved ? 2 : 1;
    projections = {{both, 0, step}, {both, weights.interleaved ? 1 : intermediate, step}};
  }
  projections.push_back({check("down", weights.down, hidden, intermediate)});
  return projections;
}

ExpertKinds::Entry entry_of(const Stack& stack) {
  ExpertKinds::Entry entry{stack.kind, {}};
  stack.format->info.name.copy(entry.format.data(), entry.format.size() - 1);
  return entry;
}

ExpertKinds::ExpertKinds(const Projections& projections) {
  for (const Projection& projection : projections) entries.at(count++) = entry_of(projection.stack);
}

std::string to_string(const ExpertKinds::Entry& entry) {
  std::string text = entry.format.data();
  if (const auto* coding = std::get_if<Coding>(&entry.kind.layout)) {
    constexpr std::string_view kScales[kKindsOfFactors] = {"", "fp32", "fp16", "bf16", "e8m0", "e4m3", "int8", "4-bit"};
    text += fmt::format(" + {} scales for each {}", kScales[static_cast<int>(coding->scales)], coding->group);
    if (coding->offsets == Factor::kZeroPoints) text += " + zero_points";
  }
  if (entry.kind.ordered) text += " + group_index";
  if (entry.kind.scaled) text += " + a scale for each output";
  return entry.kind.biased ? text + " + bias" : text;
}

void check_like_first(const Stack& stack, const ExpertKinds::Entry& first) {
  const ExpertKinds::Entry entry = entry_of(stack);
  require(entry.kind == first.kind && entry.format == first.format, "{} is {}, and the first expert's is {}",
          stack.expected.name, to_string(entry), to_string(first));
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
