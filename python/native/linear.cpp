// The dense layer.

#include "array.h"
#include "team.h"
#include "weight.h"

namespace symfuse::python {
namespace {

struct LinearHandle {
  std::shared_ptr<Job> job;
  Linear layer;
};

LinearHandle make_linear(const TeamHandle& team, nb::handle weight, nb::handle quantize,
                         nb::handle quantize_activations, nb::handle arithmetic, nb::handle name, nb::handle outputs) {
  const LinearConfig config{.quantize = quantization(quantize),
                            .quantize_activations = boolean("quantize_activations", quantize_activations),
                            .arithmetic = arithmetic_of(arithmetic),
                            .name = text("name", name),
                            .outputs = unless_none(integer<int64_t>, "outputs", outputs)};
  HeldWeights held;
  const Weight matrix = held.read("weight", weight);
  return {team.job, unlocked([&] { return Linear(team.team, matrix, config); })};
}

/// `out`, or a new array for what `layer` makes of `tokens`.
Array output_of(const Linear& layer, nb::handle out, const Array& tokens, nb::handle type) {
  const Dims shape = with_last(tokens.view().shape(), layer.shape()[0]);
  Array output = tokens.result(out, shape, unless_none(dtype, "dtype", type));
  check_batch(tokens, output);
  return output;
}

nb::object forward(const LinearHandle& self, nb::handle out, nb::handle x, nb::handle type, nb::handle same_tokens) {
  const LinearOptions options{.same_tokens = boolean("same_tokens", same_tokens)};
  Array tokens("x", x);
  const TensorView from = tokens.rows();
  Array output = output_of(self.layer, out, tokens, type);
  const TensorView to = output.rows();
  unlocked([&] { self.layer.forward(to, from, options); });
  return output.finish();
}

/// `outs` has an array or None for each of `layers`.
nb::tuple forward_together(const nb::list& layers, const nb::list& outs, nb::handle x, nb::handle type,
                           nb::handle same_tokens) {
  const LinearOptions options{.same_tokens = boolean("same_tokens", same_tokens)};
  Array tokens("x", x);
  const TensorView from = tokens.rows();
  std::vector<Array> arrays;
  std::vector<LinearOutput> outputs;
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const Linear& layer = nb::cast<const LinearHandle&>(layers[index]).layer;
    arrays.push_back(output_of(layer, outs[index], tokens, type));
    outputs.push_back({layer, arrays.back().rows()});
  }
  unlocked([&] { Linear::forward_together(outputs, from, options); });
  nb::list results;
  for (const Array& array : arrays) results.append(array.finish());
  return nb::tuple(results);
}

nb::object unpack_linear(const LinearHandle& self, nb::handle out, nb::handle first_row) {
  const int64_t first = integer("first_row", first_row);
  Array output("out", out, Array::kOutput);
  unlocked([&] { self.layer.unpack(output.view(), first); });
  return output.finish();
}

nb::tuple linear_shape(const LinearHandle& self) { return to_tuple(self.layer.shape()); }
int64_t linear_bytes(const LinearHandle& self) { return self.layer.weight_bytes(); }

}  // namespace

void bind_linear(nb::module_& module) {
  const nb::class_<LinearHandle> linear(module, "Linear");
  define(module, "make_linear", make_linear);
  define(module, "linear", forward);
  define(module, "linear_together", forward_together);
  define(module, "unpack_linear", unpack_linear);
  define(module, "linear_shape", linear_shape);
  define(module, "linear_bytes", linear_bytes);
}

}  // namespace symfuse::python
