#include "moe/inputs.h"

#include <algorithm>
#include <cmath>

#include "moe/formats.h"

namespace symfuse::cli {

Weight MoeInputs::Matrices::weight() const {
  return {.data = transposed ? data.view() : data.view().transposed(),
          .scales = scales.view(),
          .format = format,
          .group_size = group_size,
          .group_outputs = group_outputs,
          .global_scale = global_scale.view(),
          .inputs = inputs};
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
