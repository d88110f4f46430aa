#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "symfuse/export.h"
#include "symfuse/moe.h"

namespace symfuse {

struct DispatchConfig {
  std::int64_t num_experts = 0;  ///< In the whole team.
  std::int64_t hidden_size = 0;
  DType dtype = DType::kBFloat16;  ///< Of tokens, results and outputs: fp32, fp16 or bf16.
  Placement placement{};
};

/// What this PE's experts have to compute. It is valid until the next `dispatch`.
struct Dispatched {
  /// [rows, hidden_size], ordered by expert, source PE and token. A token appears once for each expert that it names.
  /// The caller may overwrite them with their results.
  TensorView tokens;
  /// The rows of `local_experts(...)[i]` are [expert_offsets[i], expert_offsets[i + 1]).
  std::span<const std::int64_t> expert_offsets;
  /// Slots of this PE's tokens that a capacity turned away.
  std::int64_t dropped_slots = 0;
};

/// The communication of `MoeLayer` on its own, for callers who bring their experts. It holds one batch at a time.
class SYMFUSE_API Dispatcher {
 public:
  /// Collective.
  Dispatcher(const Team& team, const DispatchConfig& config);
  Dispatcher(Dispatcher&&) noexcept;
  Dispatcher& operator=(Dispatcher&&) noexcept;
  ~Dispatcher();

  /// Collective. Sends each token to its experts' PEs. The arguments are as in `MoeLayer::forward`.
  Dispatched dispatch(const ConstTensorView& x, const ConstTensorView& expert_ids, const MoeOptions& options = {});

  /// Collective. Returns `results`, one for each row of the latest dispatch, to their tokens, and adds up each token's
  /// in slot order, in fp32, times `expert_weights`. `out` overlaps neither.
  void combine(const TensorView& out, const ConstTensorView& results, const ConstTensorView& expert_weights);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace symfuse
