#include "ops/moe/grouped.h"

#include <mutex>

#include "base/errors.h"
#include "base/overlap.h"
#include "ops/checks.h"
#include "ops/moe/placement.h"
#include "ops/moe/projections.h"
#include "runtime/group.h"

namespace symfuse {

using namespace detail;

namespace {

/// All of a job's grouped products share them, and take turns as they do for its threads.
struct GroupedBuffers {
  std::mutex turn;
  std::vector<ExpertBlock> blocks;
  std::vector<const std::byte*> rows;
};

Stack check_grouped(const Weight& weight, bool stacked, const GroupedOptions& options) {
  check_on_host(weight, "GroupedMatmul");
  Expected expected = expect_own_shape("weight", weight, stacked);
  if (expected.outputs != 0) check_width("the number of outputs", expected.outputs);
  check_width("the number of inputs", expected.inputs);
  expected.quantize = options.quantize;
  expected.arithmetic = options.arithmetic;
  return {weight, expected};
}

}  // namespace

GroupedMatmul::Impl::Impl(const Team& team, const Stack& stack, int64_t experts, const GroupedOptions& options)
    : job_(Group::of(team).shared_job()), kind_(stack), arithmetic_(options.arithmetic) {
  weights_.reserve(job_->kernels(), job_->pool(),
                   {stack.kind, experts, stack.expected.outputs, stack.expected.inputs, options.quantize_activations});
}

void GroupedMatmul::Impl::pack(int64_t first, const Stack& stack) {
  job_->check_usable();
  const Interruptible interruptible = job_->interruptible();
  weights_.pack(job_->pool(), first, stack);
}

void GroupedMatmul::Impl::forward(const TensorView& out, const ConstTensorView& rows,
                                  std::span<const int64_t> offsets) const {
  job_->check_usable();
  check_call(out, rows, offsets);
  const Interruptible interruptible = job_->interruptible();
  GroupedBuffers& buffers = job_->extension<GroupedBuffers>();
  const std::lock_guard turn(buffers.turn);
  buffers.blocks.clear();
  buffers.blocks.reserve(offsets.size() + rows.size(0) / kBlockRows);
  for_each_block(offsets, kBlockRows, [&](ExpertBlock block) { buffers.blocks.push_back(block); });
  buffers.rows.resize(rows.size(0));
  for (int64_t row = 0; row < rows.size(0); ++row) buffers.rows[row] = row_of(rows, row);
  multiply(out, buffers.blocks, {buffers.rows, rows.dtype()});
}

void GroupedMatmul::Impl::unpack(const TensorView& out, int64_t expert, int64_t first_row) const {
  job_->check_usable();
  weights_.unpack(job_->pool(), out, expert, first_row);
}

void GroupedMatmul::Impl::check_call(const TensorView& out, const ConstTensorView& rows,
                                     std::span<const int64_t> offsets) const {
  const StackPlan& plan = weights_.plan();
  check_view("rows", rows, 2);
  check_compute_float("rows", rows.dtype());
  check_rows("rows", rows, rows.dtype(), {rows.size(0), plan.inputs});
  check_compute_float("out", out.dtype());
  check_rows("out", out, out.dtype(), {rows.size(0), plan.outputs});
  check_apart({{"out", out}}, {{"rows", rows}, {"expert_offsets", ConstTensorView(offsets)}});
  require(std::ssize(offsets) == plan.matrices + 1, "expert_offsets has {} entries, expected {} for {} experts",
          offsets.size(), plan.matrices + 1, plan.matrices);
  require(offsets.front() == 0 && offsets.back() == rows.size(0), "expert_offsets run from {} to {}, expected 0 to {}",
          offsets.front(), offsets.back(), rows.size(0));
  for (std::size_t i = 1; i < offsets.size(); ++i)
    require(offsets[i - 1] <= offsets[i], "expert_offsets fall from {} to {} at entry {}", offsets[i - 1], offsets[i],
            i);
}

void GroupedMatmul::Impl::multiply(const TensorView& out, std::span<const ExpertBlock> blocks, const Rows& rows) const {
  const auto narrow = kernels_for(job_->kernels(), out.dtype()).narrow;
  const auto block = [&](int64_t index) { return Block{blocks[index].rows, {&weights_, 1}, blocks[index].expert}; };
  const auto poll = [&] {
    job_->check_usable();
    Interruptible::poll();
  };
  const auto finish = [&](const RowPiece& piece) {
    narrow(row_of(out, piece.row) + piece.columns.first * size_of(out.dtype()), piece.values[0], piece.columns.count);
  };
  job_->multiplier().run({"grouped product", rows, std::ssize(blocks), block, poll, finish}, {job_->trace()});
}

GroupedMatmul::GroupedMatmul(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

GroupedMatmul::GroupedMatmul(const Team& team, const Weight& weight, const GroupedOptions& options) {
  const Stack stack = check_grouped(weight, true, options);
  const auto impl = std::make_shared<Impl>(team, stack, stack.experts(), options);
  impl->pack(0, stack);
  impl_ = impl;
}

GroupedMatmul GroupedMatmul::load(const Team& team, int64_t experts, const std::function<Weight(int64_t)>& matrix,
                                  const GroupedOptions& options) {
  require(experts >= 1 && experts <= kMaxExperts, "experts is {}, expected 1 to {}", experts, kMaxExperts);
  require(matrix != nullptr, "the loader is empty");
  std::optional<Stack> first;
  std::shared_ptr<Impl> impl;
  for (int64_t expert = 0; expert < experts; ++expert) {
    const Weight weight = matrix(expert);
    about_expert(expert, [&] {
      const Stack stack = first ? Stack(weight, first->expected) : check_grouped(weight, false, options);
      if (!first) impl = std::make_shared<Impl>(team, first.emplace(stack), experts, options);
      check_like_first(stack, WeightKind(*first));
      impl->pack(expert, stack);
    });
  }
  return GroupedMatmul(impl);
}

void GroupedMatmul::forward(const TensorView& out, const ConstTensorView& rows,
                            std::span<const int64_t> expert_offsets) const {
  require(impl_ != nullptr, "this GroupedMatmul has been moved from");
  impl_->forward(out, rows, expert_offsets);
}

void GroupedMatmul::unpack(const TensorView& out, int64_t expert, int64_t first_row) const {
  require(impl_ != nullptr, "this GroupedMatmul has been moved from");
  impl_->unpack(out, expert, first_row);
}

Dims GroupedMatmul::shape() const {
  require(impl_ != nullptr, "this GroupedMatmul has been moved from");
  const StackPlan& plan = impl_->weights().plan();
  return {plan.matrices, plan.outputs, plan.inputs};
}

int64_t GroupedMatmul::weight_bytes() const { return impl_ ? impl_->weights().bytes() : 0; }

}  // namespace symfuse
