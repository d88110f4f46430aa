// Weights in any format, as the operators take them and on their own.

#include "weight.h"

#include "array.h"

namespace symfuse::python {
namespace {

nb::list list_formats() {
  nb::list rows;
  for (const FormatInfo& format : weight_formats()) {
    const nb::str name(format.name.data(), format.name.size());
    rows.append(nb::make_tuple(name, format.block_inputs, format.block_bytes));
  }
  return rows;
}

nb::tuple weight_shape(nb::handle weight) {
  HeldWeights held;
  return to_tuple(shape_of(held.read("weight", weight)));
}

nb::object values_of(nb::handle weight, nb::handle quantize) {
  HeldWeights held;
  const Weight source = held.read("weight", weight);
  const Quantization target = quantization(quantize);
  const Array data("weight", weight.attr("data"), Array::kWeight);
  const Array values = data.result(nb::none(), shape_of(source), DType::kFloat32);
  unlocked([&] { dequantize(values.view(), source, target); });
  return values.finish();
}

}  // namespace

Weight HeldWeights::read(const std::string& name, nb::handle weight) {
  const auto optional = [&](const char* field) {
    const nb::object array = weight.attr(field);
    return array.is_none() ? ConstTensorView() : hold(name + "." + field, array);
  };
  const auto number = [&](const char* field) { return integer(name + "." + field, weight.attr(field)); };
  return {.data = hold(name, weight.attr("data")),
          .scales = optional("scales"),
          .format = unless_none(text, name + ".format", weight.attr("format")).value_or(""),
          .group_size = number("group_size"),
          .group_outputs = number("group_outputs"),
          .zero_points = optional("zero_points"),
          .group_index = optional("group_index"),
          .global_scale = optional("global_scale"),
          .bias = optional("bias"),
          .inputs = number("inputs")};
}

ConstTensorView HeldWeights::hold(const std::string& name, nb::handle array) {
  const Array seen(name.c_str(), array, Array::kWeight);
  arrays_.push_back(nb::borrow(seen.object()));
  return seen.view();
}

Quantization quantization(nb::handle quantize) {
  if (quantize.is_none()) return Quantization::kNone;
  return static_cast<Quantization>(1 + position("quantize", quantize, {"int8", "q8_0", "q4_0", "fp8"}));
}

Arithmetic arithmetic_of(nb::handle arithmetic) {
  return choice<Arithmetic>("arithmetic", arithmetic, {"standard", "narrow"});
}

nb::tuple to_tuple(const Dims& shape) {
  nb::list sizes;
  for (const int64_t size : shape) sizes.append(size);
  return nb::tuple(sizes);
}

void bind_weights(nb::module_& module) {
  define(module, "weight_formats", list_formats);
  define(module, "weight_shape", weight_shape);
  define(module, "dequantize", values_of);
}

}  // namespace symfuse::python
