#include "ops/matmul/operands.h"

#include <algorithm>

#include "base/errors.h"
#include "base/overlap.h"

namespace symfuse::detail {
namespace {

void check_scales(std::string_view name, const ConstTensorView& scales, DType type, int64_t count, Device device) {
  if (type != DType::kInt8) return require(scales.rank() == 0, "{} are for int8 operands, not {}", name, name_of(type));
  check_shape(name, scales, {count});
  check_dtype(name, scales, DType::kFloat32);
  check_resident(name, scales, device);
}

void check_output(std::string_view name, const TensorView& view, const Dims& shape, Device device) {
  check_shape(name, view, shape);
  check_resident(name, view, device);
}

void check_overlap(const Operands& operands, const TensorView& gathered = {}) {
  check_apart({{"out", operands.out}, {"gathered", gathered}},
              {{"a", operands.a},
               {"b", operands.b != nullptr ? *operands.b : ConstTensorView()},
               {"a_scales", operands.a_scales},
               {"b_scales", operands.b_scales}});
}

}  // namespace

void PackedOperand::describe(const ConstTensorView& b, const ConstTensorView& scales) {
  check_view("b", b, 2);
  device = b.device();
  type = b.dtype();
  depth = b.size(0);
  columns = b.size(1);
  require(is_compute_float(*type) || type == DType::kInt8, "b is {}, expected fp32, fp16, bf16 or int8",
          name_of(*type));
  require(type != DType::kInt8 || depth <= kMaxInt8Depth, "b has {} rows, but int8 sums are exact only up to {}", depth,
          kMaxInt8Depth);
  check_resident("b", b, device);
  check_scales("b_scales", scales, *type, columns, device);
}

Stack PackedOperand::describe(const Weight& weight, Quantization quantize) {
  Expected expected = expect_own_shape("weight", weight, false);
  expected.quantize = quantize;
  expected.arithmetic = Arithmetic::kNarrow;  // The caller quantizes `a` for an int8 B, so nothing is rounded unasked.
  expected.device = device = weight.data.device();
  Stack stack(weight, expected);
  type = stack.row_type;
  depth = expected.inputs;
  columns = expected.outputs;
  return stack;
}

const PackedOperand& check_operands(const Operands& operands, PackedOperand& unpacked) {
  const ConstTensorView& a = operands.a;
  if (operands.b != nullptr) unpacked.describe(*operands.b, operands.b_scales);
  const PackedOperand* const b = operands.b != nullptr ? &unpacked : operands.packed;
  require(b != nullptr, "the PackedMatrix has been moved from");
  check_view("a", a, 2);
  if (b->type) require(a.dtype() == b->type, "a is {} and b is {}", name_of(a.dtype()), name_of(*b->type));
  if (!b->type) check_compute_float("a", a.dtype());
  require(a.size(1) == b->depth, "a has {} columns, and b has {} rows", a.size(1), b->depth);
  check_resident("a", a, b->device);
  check_scales("a_scales", operands.a_scales, a.dtype(), a.size(0), b->device);
  check_compute_float("out", operands.out.dtype());
  require(operands.b != nullptr || operands.b_scales.rank() == 0, "a packed b has its scales already");
  return *b;
}

int64_t open_reduce(Collective& call, const Operands& operands, bool to_all, Prepare prepare) {
  int64_t row_bytes = 0;
  call.open([&](Signature& signature) {
    const PackedOperand& b = prepare(signature);
    const int64_t rows = operands.a.size(0);
    const int64_t out_rows = to_all ? rows : owned_rows(rows, call.size(), call.rank()).count;
    check_output("out", operands.out, {out_rows, b.columns}, b.device);
    check_overlap(operands);
    signature.add("M", rows).add("N", b.columns).add("out", name_of(operands.out.dtype()));
    row_bytes = b.depth * size_of(operands.a.dtype());
    signature.carry(std::as_bytes(std::span(&row_bytes, 1)));
  });
  for (int rank = 0; rank < call.size(); ++rank) row_bytes = std::max(row_bytes, call.payload_as<int64_t>(rank));
  return row_bytes;
}

int64_t open_gather(Collective& call, const Operands& operands, const TensorView& gathered, FirstRows& first_row,
                    Prepare prepare) {
  const PackedOperand* b = nullptr;
  int64_t rows = 0;
  call.open([&](Signature& signature) {
    b = &prepare(signature);
    signature.add("K", b->depth).add("dtype", name_of(operands.a.dtype()));
    rows = operands.a.size(0);
    signature.carry(std::as_bytes(std::span(&rows, 1)));
  });
  first_row[0] = 0;
  for (int rank = 0; rank < call.size(); ++rank) {
    first_row[rank + 1] = first_row[rank] + call.payload_as<int64_t>(rank);
    rows = std::max(rows, call.payload_as<int64_t>(rank));
  }
  call.together([&] {
    check_output("out", operands.out, {first_row[call.size()], b->columns}, b->device);
    if (gathered.rank() == 0) return check_overlap(operands);
    check_output("gathered", gathered, {first_row[call.size()], b->depth}, b->device);
    check_dtype("gathered", gathered, operands.a.dtype());
    check_overlap(operands, gathered);
  });
  return rows;
}

}  // namespace symfuse::detail
