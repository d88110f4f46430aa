#pragma once

#include "base/arithmetic.h"
#include "kernels/cpu/kernel_table.h"
#include "symfuse/moe.h"

namespace symfuse::detail {

inline constexpr int64_t kMaxWidth = int64_t{1} << 24;
inline constexpr int64_t kMaxSlots = int64_t{1} << 16;

/// Entry [token, slot] of int32 or int64 ids.
inline int64_t expert_id(const ConstTensorView& ids, int64_t token, int64_t slot) {
  const int64_t offset = token * ids.stride(0) + slot * ids.stride(1);
  return ids.dtype() == DType::kInt32 ? static_cast<const std::int32_t*>(ids.data())[offset]
                                      : static_cast<const int64_t*>(ids.data())[offset];
}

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

void check_width(std::string_view name, int64_t width);
void check_rows(std::string_view name, const ConstTensorView& view, DType type, const Dims& shape, Device device = {});

}  // namespace symfuse::detail
