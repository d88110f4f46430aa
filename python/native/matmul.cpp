// Packed matrices and the fused matmuls.

#include "array.h"
#include "team.h"
#include "weight.h"

namespace symfuse::python {
namespace {

struct MatrixHandle {
  std::shared_ptr<Job> job;
  PackedMatrix matrix;
  int64_t depth;
  int64_t columns;
};

PackOptions pack_options(nb::handle quantize, nb::handle quantize_activations) {
  return {.quantize = quantization(quantize),
          .quantize_activations = boolean("quantize_activations", quantize_activations)};
}

MatrixHandle pack(const TeamHandle& team, nb::handle b, nb::handle quantize, nb::handle quantize_activations) {
  const Array matrix("b", b, Array::kWeight);
  const PackOptions options = pack_options(quantize, quantize_activations);
  const TensorView& view = matrix.view();
  return {team.job, unlocked([&] { return PackedMatrix(team.team, view, options); }), view.size(0), view.size(1)};
}

MatrixHandle pack_weight(const TeamHandle& team, nb::handle b, nb::handle quantize, nb::handle quantize_activations) {
  HeldWeights held;
  const Weight weight = held.read("weight", b);
  const PackOptions options = pack_options(quantize, quantize_activations);
  PackedMatrix packed = unlocked([&] { return PackedMatrix::from_weight(team.team, weight, options); });
  const Dims shape = shape_of(weight);
  return {team.job, std::move(packed), shape[1], shape[0]};
}

nb::tuple scattered(const TeamHandle& team, nb::handle rows) {
  const RowRange mine = scattered_rows(team.team, integer("rows", rows));
  return nb::make_tuple(mine.first, mine.first + mine.count);
}

nb::tuple packed_shape(const MatrixHandle& self) { return nb::make_tuple(self.depth, self.columns); }
int64_t packed_bytes(const MatrixHandle& self) { return self.matrix.weight_bytes(); }

enum class Matmul { kReduceScatter, kAllReduce, kAllGather };

Dims product_shape(Matmul call, const Team& team, Array& a, int64_t columns, nb::handle counts) {
  const int64_t rows = a.matrix().size(0);
  const Dims shape = with_last(a.view().shape(), columns);
  if (call == Matmul::kAllReduce) return shape;
  if (call == Matmul::kReduceScatter) return {scattered_rows(team, rows).count, columns};
  const Dims stacked = shape.rank() == 1 ? Dims{1, columns} : shape;
  return with_first(stacked, total_rows(stacked[0], row_counts("counts", counts, team.size()), team.size()));
}

nb::object matmul(const TeamHandle& team, nb::handle name, nb::handle out, nb::handle a, nb::handle b,
                  nb::handle counts, nb::handle type, nb::handle a_scales, nb::handle b_scales, nb::handle gathered) {
  const auto call = choice<Matmul>("call", name, {"matmul_reduce_scatter", "matmul_all_reduce", "all_gather_matmul"});
  const auto* packed = nb::isinstance<MatrixHandle>(b) ? nb::inst_ptr<MatrixHandle>(b) : nullptr;
  Array left("a", a);
  const Array right = packed != nullptr ? Array::optional("b", nb::none()) : Array("b", b, Array::kWeight);
  if (packed == nullptr && right.view().rank() != 2) reject("the shape of b", b.attr("shape"), "[depth, columns]");
  const int64_t columns = packed != nullptr ? packed->columns : right.view().size(1);
  const DType usual = left.view().dtype() == DType::kInt8 ? DType::kFloat32 : left.view().dtype();
  Array row_scales = Array::optional("a_scales", a_scales);
  Array column_scales = Array::optional("b_scales", b_scales, Array::kWeight);
  Array output = left.result(out, product_shape(call, team.team, left, columns, counts),
                             type.is_none() ? usual : dtype("dtype", type));
  Array all_rows = Array::optional("gathered", gathered, Array::kOutput);
  const TensorView to = output.matrix();
  const TensorView from = left.matrix();
  const MatmulOptions options{.a_scales = row_scales.flat(), .b_scales = column_scales.flat(), .stream = left.stream()};
  const AllGatherMatmulOptions gathering{.a_scales = options.a_scales,
                                         .b_scales = options.b_scales,
                                         .gathered = all_rows.matrix(),
                                         .stream = options.stream};
  const auto multiply = [&](const auto& operand) {
    const Unlocked scope;
    if (call == Matmul::kReduceScatter) return matmul_reduce_scatter(team.team, to, from, operand, options);
    if (call == Matmul::kAllReduce) return matmul_all_reduce(team.team, to, from, operand, options);
    all_gather_matmul(team.team, to, from, operand, gathering);
  };
  packed != nullptr ? multiply(packed->matrix) : multiply(ConstTensorView(right.view()));
  all_rows.finish();
  return output.finish();
}

}  // namespace

void bind_matmuls(nb::module_& module) {
  const nb::class_<MatrixHandle> matrix(module, "Matrix");
  define(module, "pack", pack);
  define(module, "pack_weight", pack_weight);
  define(module, "packed_shape", packed_shape);
  define(module, "packed_bytes", packed_bytes);
  define(module, "scattered_rows", scattered);
  define(module, "matmul", matmul);
}

}  // namespace symfuse::python
