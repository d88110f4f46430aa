#pragma once

#include "kernels/cpu/gemm.h"
#include "ops/moe/blocks.h"
#include "runtime/job.h"
#include "symfuse/grouped.h"

namespace symfuse {

class GroupedMatmul::Impl {
 public:
  /// Makes room for `experts` matrices like those of `stack`.
  Impl(const Team& team, const detail::Stack& stack, std::int64_t experts, const GroupedOptions& options);

  void pack(std::int64_t first, const detail::Stack& stack);
  void forward(const TensorView& out, const ConstTensorView& rows, std::span<const std::int64_t> offsets) const;
  void unpack(const TensorView& out, std::int64_t expert, std::int64_t first_row) const;

  const detail::Job& job() const { return *job_; }
  const detail::WeightKind& kind() const { return kind_; }
  Arithmetic arithmetic() const { return arithmetic_; }
  const detail::PackedWeights& weights() const { return weights_; }

 private:
  void check_call(const TensorView& out, const ConstTensorView& rows, std::span<const std::int64_t> offsets) const;
  void multiply(const TensorView& out, std::span<const detail::ExpertBlock> blocks, const detail::Rows& rows) const;

  const std::shared_ptr<detail::Job> job_;
  const detail::WeightKind kind_;
  const Arithmetic arithmetic_;
  detail::PackedWeights weights_;
};

}  // namespace symfuse
