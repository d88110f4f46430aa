#include "ops/moe/check.h"

#include <bit>
#include <cmath>

#include "base/errors.h"
#include "base/tensors.h"
#include "kernels/formats/format.h"
#include "runtime/gpu/devices.h"
#include "runtime/signature.h"

namespace symfuse::detail {
namespace {

void check_ids(const ConstTensorView& ids, int64_t tokens) {
  check_view("expert_ids", ids, 2);
  require(ids.dtype() == DType::kInt32 || ids.dtype() == DType::kInt64, "expert_ids is {}, expected int32 or int64",
          name_of(ids.dtype()));
  require(ids.size(0) == tokens, "expert_ids has {} rows, and x has {}", ids.size(0), tokens);
  require(ids.size(1) <= kMaxSlots, "a token has {} slots, and the limit is {}", ids.size(1), kMaxSlots);
}

}  // namespace

std::uint64_t hash_of_routes(const ConstTensorView& ids, const ConstTensorView& weights, int64_t token) {
  std::uint64_t hash = 1;
  for (int64_t slot = 0; slot < ids.size(1); ++slot) {
    const auto id = static_cast<std::uint64_t>(expert_id(ids, token, slot) + 1);
    const std::uint64_t weight = id == 0 ? 0 : std::bit_cast<std::uint32_t>(expert_weight(weights, token, slot));
    hash = mix_hash(hash, id << 32 | weight);
  }
  return hash;
}

void check_config(const MoeConfig& config) {
  check_compute_float("dtype", config.dtype);
  check_width("hidden_size", config.hidden_size);
  check_width("intermediate_size", config.intermediate_size);
  quantizer(config.quantize);
  name_of(config.arithmetic);
  const std::string_view activation = activation_name(config.activation);
  require(config.weighting == Weighting::kOutput || config.weighting == Weighting::kInput, "{} is not a weighting",
          static_cast<int>(config.weighting));
  require(!config.alpha || config.activation == Activation::kGptOss, "alpha is given, which {} does not take",
          activation);
  const auto [limit, alpha] = gate_options(config);
  require(limit > 0, "limit is {}, expected a positive number", limit);
  require(alpha > 0 && std::isfinite(alpha), "alpha is {}, expected a positive, finite number", alpha);
}

std::string_view activation_name(Activation activation) {
  constexpr std::string_view kNames[] = {"silu", "gelu", "gelu_tanh", "relu", "gpt_oss", "relu_squared"};
  const auto index = static_cast<std::size_t>(activation);
  require(index < std::size(kNames), "{} is not an activation", static_cast<int>(activation));
  return kNames[index];
}

GateOptions gate_options(const MoeConfig& config) {
  return {config.limit.value_or(config.activation == Activation::kGptOss ? 7 : INFINITY),
          config.alpha.value_or(1.702F)};
}

void check_tokens(const ConstTensorView& x, const ConstTensorView& expert_ids, DType type, int64_t hidden_size,
                  const MoeOptions& options, Device device) {
  check_view("x", x, 2);
  check_rows("x", x, type, {x.size(0), hidden_size}, device);
  check_ids(expert_ids, x.size(0));
  check_resident("expert_ids", expert_ids, device);
  require(options.capacity >= 0, "the capacity is {}, expected 0 (for none) or more", options.capacity);
}

void check_id_range(const ConstTensorView& ids, int64_t num_experts) {
  for (int64_t token = 0; token < ids.size(0); ++token) {
    for (int64_t slot = 0; slot < ids.size(1); ++slot) {
      const int64_t id = expert_id(ids, token, slot);
      require(id >= -1 && id < num_experts,
              "token {}: expert id {} is out of range ({} experts; -1 marks an empty slot)", token, id, num_experts);
    }
  }
}

void check_outputs(const TensorView& out, const ConstTensorView& expert_weights, DType type, int64_t hidden_size,
                   const Dims& slots, Device device) {
  check_rows("out", out, type, {slots[0], hidden_size}, device);
  check_shape("expert_weights", expert_weights, slots);
  check_compute_float("expert_weights", expert_weights.dtype());
  check_resident("expert_weights", expert_weights, device);
}

}  // namespace symfuse::detail
