// The grouped product.

#include "array.h"
#include "team.h"
#include "weight.h"

namespace symfuse::python {
namespace {

struct GroupedHandle {
  std::shared_ptr<Job> job;
  GroupedMatmul product;
};

GroupedOptions options_of(nb::handle quantize, nb::handle quantize_activations, nb::handle arithmetic) {
  return {.quantize = quantization(quantize),
          .quantize_activations = boolean("quantize_activations", quantize_activations),
          .arithmetic = arithmetic_of(arithmetic)};
}

GroupedHandle make_grouped(const TeamHandle& team, nb::handle weight, nb::handle quantize,
                           nb::handle quantize_activations, nb::handle arithmetic) {
  const GroupedOptions options = options_of(quantize, quantize_activations, arithmetic);
  HeldWeights held;
  const Weight stack = held.read("weight", weight);
  return {team.job, unlocked([&] { return GroupedMatmul(team.team, stack, options); })};
}

GroupedHandle load_grouped(const TeamHandle& team, nb::handle loader, nb::handle experts, nb::handle quantize,
                           nb::handle quantize_activations, nb::handle arithmetic) {
  const GroupedOptions options = options_of(quantize, quantize_activations, arithmetic);
  const int64_t count = integer("experts", experts);
  HeldWeights held;
  const auto matrix = [&](int64_t index) {
    const nb::gil_scoped_acquire lock;
    held.release();
    return held.read("weight", loader(index));
  };
  return {team.job, unlocked([&] { return GroupedMatmul::load(team.team, count, matrix, options); })};
}

std::span<const int64_t> offsets_in(Array& offsets) {
  const TensorView& view = offsets.view();
  if (view.rank() != 1 || view.dtype() != DType::kInt64 || !view.device().is_cpu()) {
    reject(offsets.name(), offsets.object(), "int64 [experts + 1] on the CPU");
  }
  return {static_cast<const int64_t*>(offsets.flat().data()), static_cast<std::size_t>(offsets.count())};
}

nb::object multiply(const GroupedHandle& self, nb::handle out, nb::handle rows, nb::handle expert_offsets,
                    nb::handle type) {
  Array inputs("rows", rows);
  Array offsets("expert_offsets", expert_offsets);
  const std::span<const int64_t> runs = offsets_in(offsets);
  const TensorView from = inputs.rows();
  const Dims shape = with_last(inputs.view().shape(), self.product.shape()[1]);
  Array output = inputs.result(out, shape, unless_none(dtype, "dtype", type));
  check_batch(inputs, output);
  const TensorView to = output.rows();
  unlocked([&] { self.product.forward(to, from, runs); });
  return output.finish();
}

nb::object unpack_grouped(const GroupedHandle& self, nb::handle out, nb::handle expert, nb::handle first_row) {
  const int64_t index = integer("expert", expert);
  const int64_t first = integer("first_row", first_row);
  Array output("out", out, Array::kOutput);
  unlocked([&] { self.product.unpack(output.view(), index, first); });
  return output.finish();
}

nb::tuple grouped_shape(const GroupedHandle& self) { return to_tuple(self.product.shape()); }
int64_t grouped_bytes(const GroupedHandle& self) { return self.product.weight_bytes(); }

}  // namespace

void bind_grouped(nb::module_& module) {
  const nb::class_<GroupedHandle> grouped(module, "Grouped");
  define(module, "make_grouped", make_grouped);
  define(module, "load_grouped", load_grouped);
  define(module, "grouped_matmul", multiply);
  define(module, "unpack_grouped", unpack_grouped);
  define(module, "grouped_shape", grouped_shape);
  define(module, "grouped_bytes", grouped_bytes);
}

}  // namespace symfuse::python
