#pragma once

#include "base/arithmetic.h"
#include "symfuse/moe.h"

namespace symfuse::detail {

inline constexpr int64_t kMaxWidth = int64_t{1} << 24;
inline constexpr int64_t kMaxSlots = int64_t{1} << 16;

/// One PE's arguments to a forward pass.
struct Batch {
  const TensorView& out;
  const ConstTensorView& x;
  const ConstTensorView& expert_ids;
  const ConstTensorView& expert_weights;

  int64_t tokens() const { return x.size(0); }
  int64_t slots() const { return expert_ids.size(1); }
};

/// Entry [token, slot] of int32 or int64 ids.
inline int64_t expert_id(const ConstTensorView& ids, int64_t token, int64_t slot) {
  const int64_t offset = token * ids.stride(0) + slot * ids.stride(1);
  return ids.dtype() == DType::kInt32 ? static_cast<const std::int32_t*>(ids.data())[offset]
                                      : static_cast<const int64_t*>(ids.data())[offset];
}

/// What the experts multiply in. A PE that holds none, and passed no weights, has to learn it from the others.
enum class Arithmetic { kUnknown, kFloat, kInt8 };

void check_config(const MoeConfig& config);
Arithmetic check_weights(const MoeConfig& config, const MoeWeights& weights, int64_t local_experts);

/// Reads every id, so that nothing is sent or written unless all are in range.
void check_batch(const MoeConfig& config, const Batch& batch, const MoeOptions& options);

}  // namespace symfuse::detail
