// The entry points of the fused matmuls, which hand a call to the device that A is on.

#include "symfuse/matmul.h"

#include "base/errors.h"
#include "ops/matmul/gpu/product.h"
#include "ops/matmul/product.h"

namespace symfuse {

using namespace detail;

namespace {

const MatmulBackend& backend_for(const ConstTensorView& view) {
  static constexpr MatmulBackend kCpu{pack_on_cpu, matmul_reduce, gather_matmul};
  static constexpr MatmulBackend kGpu{pack_on_gpu, matmul_reduce_on_gpu, gather_matmul_on_gpu};
  return view.device().is_cpu() ? kCpu : kGpu;
}

void run_reduce(const Team& team, const Operands& operands, bool to_all) {
  Collective::run(Group::of(team), to_all ? "matmul_all_reduce" : "matmul_reduce_scatter",
                  [&](Collective& call) { backend_for(operands.a).reduce(call, operands, to_all); });
}

std::shared_ptr<const PackedOperand> pack(const Team& team, const Weight& weight, const PackOptions& options) {
  Job& job = Group::of(team).job();
  job.check_usable();
  const Interruptible interruptible = job.interruptible();
  return backend_for(weight.data).pack(job, weight, options);
}

void run_gather(const Team& team, const Operands& operands, const TensorView& gathered) {
  Collective::run(Group::of(team), "all_gather_matmul",
                  [&](Collective& call) { backend_for(operands.a).gather(call, operands, gathered); });
}

}  // namespace

PackedMatrix::PackedMatrix(std::shared_ptr<const PackedOperand> operand) : operand_(std::move(operand)) {}

PackedMatrix::PackedMatrix(const Team& team, const ConstTensorView& b, const PackOptions& options) {
  require(b.dtype() != DType::kInt8, "b is int8, which needs scales: pack it as a Weight that has them");
  PackedOperand().describe(b, {});  // So that errors speak of b as it was given.
  operand_ = pack(team, {b.transposed()}, options);
}

PackedMatrix PackedMatrix::from_weight(const Team& team, const Weight& weight, const PackOptions& options) {
  return PackedMatrix(pack(team, weight, options));
}

std::int64_t PackedMatrix::weight_bytes() const { return operand_ ? operand_->bytes() : 0; }

RowRange scattered_rows(const Team& team, std::int64_t rows) {
  require(rows >= 0, "a product cannot have {} rows", rows);
  const Range mine = owned_rows(rows, team.size(), team.pe());
  return {mine.first, mine.count};
}

void matmul_reduce_scatter(const Team& team, const TensorView& out, const ConstTensorView& a, const ConstTensorView& b,
                           const MatmulOptions& options) {
  run_reduce(team, {out, a, &b, nullptr, options.a_scales, options.b_scales, options.stream}, false);
}

void matmul_reduce_scatter(const Team& team, const TensorView& out, const ConstTensorView& a, const PackedMatrix& b,
                           const MatmulOptions& options) {
  run_reduce(team, {out, a, nullptr, PackedOperand::of(b), options.a_scales, options.b_scales, options.stream}, false);
}

void matmul_all_reduce(const Team& team, const TensorView& out, const ConstTensorView& a, const ConstTensorView& b,
                       const MatmulOptions& options) {
  run_reduce(team, {out, a, &b, nullptr, options.a_scales, options.b_scales, options.stream}, true);
}

void matmul_all_reduce(const Team& team, const TensorView& out, const ConstTensorView& a, const PackedMatrix& b,
                       const MatmulOptions& options) {
  run_reduce(team, {out, a, nullptr, PackedOperand::of(b), options.a_scales, options.b_scales, options.stream}, true);
}

void all_gather_matmul(const Team& team, const TensorView& out, const ConstTensorView& a, const ConstTensorView& b,
                       const AllGatherMatmulOptions& options) {
  run_gather(team, {out, a, &b, nullptr, options.a_scales, options.b_scales, options.stream}, options.gathered);
}

void all_gather_matmul(const Team& team, const TensorView& out, const ConstTensorView& a, const PackedMatrix& b,
                       const AllGatherMatmulOptions& options) {
  run_gather(team, {out, a, nullptr, PackedOperand::of(b), options.a_scales, options.b_scales, options.stream},
             options.gathered);
}

}  // namespace symfuse
