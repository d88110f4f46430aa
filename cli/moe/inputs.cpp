#include "moe/inputs.h"

#include <algorithm>
#include <cmath>

#include "moe/formats.h"

namespace symfuse::cli {
namespace {

/// Entry `index` of a stack. What is not there stays so.
ConstTensorView entry(const ConstTensorView& stack, int64_t index) {
  if (stack.rank() == 0) return stack;
  const auto rest = [](const Dims& dims) { return Dims(std::span(dims.begin() + 1, dims.end())); };
  const auto* first = static_cast<const std::byte*>(stack.data()) + index * stack.stride(0) * size_of(stack.dtype());
  return {first, stack.dtype(), rest(stack.shape()), rest(stack.strides())};
}

}  // namespace

Weight MoeInputs::Matrices::weight() const {
  return {.data = transposed ? data.view() : data.view().transposed(),
          .scales = scales.view(),
          .format = format,
          .group_size = group_size,
          .group_outputs = group_outputs,
          .global_scale = global_scale.view(),
          .inputs = inputs};
}

Weight MoeInputs::Matrices::weight(int64_t expert) const {
  Weight one = weight();
  for (ConstTensorView* view : {&one.data, &one.scales, &one.global_scale}) *view = entry(*view, expert);
  return one;
}

MoeInputs random_inputs(const MoeFlags& flags, int pe, int pes) {
  std::uint64_t stream = std::uint64_t{16} * pe;
  const auto random = [&](DType type, const Dims& shape, float deviation = 1) {
    Array array(type, shape);
    array.randomize(flags.job.seed, stream++, deviation);
    return array;
  };
  const auto matrices = [&](int64_t inputs, int64_t outputs) {
    constexpr float kInt8Deviation = 74;
    const float deviation = 1 / std::sqrt(static_cast<float>(inputs));
    const int64_t experts = flags.experts_per_pe;
    if (flags.has_format())
      return random_in_format(flags.weights, {experts, outputs, inputs}, deviation, {flags.job.seed, stream++});
    const Dims shape = flags.trans_b ? Dims{experts, outputs, inputs} : Dims{experts, inputs, outputs};
    return MoeInputs::Matrices{
        random(flags.weight_type(), shape, deviation),
        flags.int8() ? random(DType::kFloat32, {experts, outputs}, deviation / kInt8Deviation) : Array(),
        flags.trans_b};
  };
  MoeInputs inputs{random(flags.dtype(), {flags.tokens, flags.hidden}),
                   Array(DType::kInt32, {flags.tokens, flags.top_k}),
                   random(DType::kFloat32, {flags.tokens, flags.top_k}), matrices(flags.hidden, 2 * flags.intermediate),
                   matrices(flags.intermediate, flags.hidden)};
  Random routing(flags.job.seed, stream);
  std::generate_n(inputs.expert_ids.data<std::int32_t>(), inputs.expert_ids.count(),
                  [&] { return static_cast<std::int32_t>(routing.next() % (flags.experts_per_pe * pes)); });
  return inputs;
}

}  // namespace symfuse::cli
