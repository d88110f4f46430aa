#pragma once

#include "base/tensors.h"
#include "kernels/cpu/kernel_table.h"
#include "ops/checks.h"
#include "symfuse/limits.h"
#include "symfuse/moe.h"

namespace symfuse::detail {

/// Entry [token, slot] of int32 or int64 ids.
inline int64_t expert_id(const ConstTensorView& ids, int64_t token, int64_t slot) {
  const int64_t offset = token * ids.stride(0) + slot * ids.stride(1);
  return ids.dtype() == DType::kInt32 ? static_cast<const std::int32_t*>(ids.data())[offset]
                                      : static_cast<const int64_t*>(ids.data())[offset];
}

inline float expert_weight(const ConstTensorView& weights, int64_t token, int64_t slot) {
  return load_float(row_of(weights, token), weights.dtype(), slot * weights.stride(1));
}

/// Of a token's ids, and of the weights of those that are not empty.
std::uint64_t hash_of_routes(const ConstTensorView& ids, const ConstTensorView& weights, int64_t token);

void check_config(const MoeConfig& config);

/// "silu", "gelu" and so on.
std::string_view activation_name(Activation activation);

/// The limit and alpha of a configuration, with their defaults.
GateOptions gate_options(const MoeConfig& config);

/// Checks all but the ids' values.
void check_tokens(const ConstTensorView& x, const ConstTensorView& expert_ids, DType type, int64_t hidden_size,
                  const MoeOptions& options, Device device = {});

/// Reads every id, so that nothing is sent or written unless all are in range.
void check_id_range(const ConstTensorView& ids, int64_t num_experts);

/// `slots` is the shape of the ids.
void check_outputs(const TensorView& out, const ConstTensorView& expert_weights, DType type, int64_t hidden_size,
                   const Dims& slots, Device device = {});

}  // namespace symfuse::detail
