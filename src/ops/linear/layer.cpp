// Makes a `Linear`, and checks its calls.

#include "ops/linear/layer.h"

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "base/overlap.h"
#include "base/resources.h"
#include "ops/checks.h"
#include "ops/slicing/batches.h"
#include "ops/slicing/lanes.h"

namespace symfuse {

using namespace detail;

struct Linear::Impl : LinearSlice {};

namespace {

struct LinearCount {
  int64_t made = 0;
};

/// Notes the number of outputs in `layer`. The stack reads this PE's rows.
Stack check_linear(const Collective& call, LinearSlice& layer, const Weight& weight, const LinearConfig& config) {
  check_on_host(weight, "Linear");
  Expected expected = expect_own_shape("weight", weight, false);
  layer.outputs = config.outputs.value_or(expected.outputs);
  check_width("the number of outputs", layer.outputs);
  check_width("the number of inputs", expected.inputs);
  const Range own = slice_of(layer.outputs, call.size(), call.rank());
  require(!config.outputs || expected.outputs == own.count, "weight has {} rows, and this PE holds {} of {} outputs",
          expected.outputs, own.count, layer.outputs);
  if (config.outputs) check_groups_of_slice("weight", weight, own);
  expected.quantize = config.quantize;
  expected.arithmetic = config.arithmetic;
  expected.read = {config.outputs ? 0 : own.first, 1, own.count};
  return {weight, expected};
}

void check_parts(const Collective& call, std::span<const LinearPart> parts, const ConstTensorView& x) {
  check_view("x", x, 2);
  check_compute_float("x", x.dtype());
  check_compute_float("out", parts[0].out->dtype());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const auto [layer, out] = parts[i];
    require(layer != nullptr, "layer {} has been moved from", i);
    require(&Group::of(layer->team) == &call.group(), "layer {} belongs to another team than layer 0", i);
    check_rows("x", x, x.dtype(), {x.size(0), layer->weights.plan().inputs});
    check_rows("out", *out, parts[0].out->dtype(), {x.size(0), layer->outputs});
    const Footprint written("out", *out);
    check_apart({written}, {{"x", x}});
    for (const LinearPart& earlier : parts.first(i)) check_apart({written}, {{"another layer's out", *earlier.out}});
  }
}

}  // namespace

Linear::Linear(const Team& team, const Weight& weight, const LinearConfig& config) {
  const auto layer = std::make_shared<Impl>(Impl{{team}});
  Collective::run(Group::of(team), "Linear", [&](Collective& call) {
    Job& job = call.job();
    std::optional<Stack> stack;
    std::string kind;
    call.open([&](Signature& signature) {
      stack = check_linear(call, *layer, weight, config);
      kind = to_string(WeightKind(*stack));
      const StackPlan plan{stack->kind, 1, stack->read().count, stack->expected.inputs, config.quantize_activations};
      // The PEs of a machine pack at the same time, so what counts is their sum.
      check_memory("packing the layer", static_cast<int64_t>(PackedWeights::bytes_for(job.kernels(), plan)),
                   call.group().members_on_this_machine());
      layer->weights.reserve(job.kernels(), job.pool(), plan);
      signature.add("arithmetic", name_of(config.arithmetic));
      signature.add("outputs", layer->outputs).add("inputs", plan.inputs).add("weights", kind);
      signature.add("quantize_activations", config.quantize_activations ? "true" : "false").add("name", config.name);
    });
    call.together([&] { layer->weights.pack(job.pool(), 0, *stack); });
    layer->number = call.state<LinearCount>().made++;
    layer->traced_name = job.traced_name(config.name);
  });
  impl_ = layer;
}

void Linear::forward(const TensorView& out, const ConstTensorView& x, const LinearOptions& options) const {
  forward_together({{*this, out}}, x, options);
}

void Linear::forward_together(std::span<const LinearOutput> outputs, const ConstTensorView& x,
                              const LinearOptions& options) {
  require(!outputs.empty(), "linear: there are no layers, expected 1 to {}", kMostLinearsTogether);
  require(outputs[0].layer.impl_ != nullptr, "this Linear has been moved from");
  const LinearSlice& first = *outputs[0].layer.impl_;
  const Subject subject{first.traced_name, x.rank() > 0 ? x.size(0) : 0};
  Collective::run(Group::of(first.team), "linear", subject, [&](Collective& call) {
    std::array<LinearPart, kMostLinearsTogether> all_parts;
    std::array<int64_t, kMostLinearsTogether> numbers;
    const std::span parts = std::span(all_parts).first(std::min(outputs.size(), kMostLinearsTogether));
    BatchSize size{};
    call.open_alike(options.same_tokens, [&](Signature& signature) {
      require(outputs.size() == parts.size(), "there are {} layers, expected 1 to {}", outputs.size(), parts.size());
      for (std::size_t i = 0; i < parts.size(); ++i) parts[i] = {outputs[i].layer.impl_.get(), &outputs[i].out};
      check_parts(call, parts, x);
      for (std::size_t i = 0; i < parts.size(); ++i) numbers[i] = parts[i].layer->number;
      size.tokens = x.size(0);
      signature.add("layers", std::span(numbers).first(parts.size())).add("x", name_of(x.dtype()));
      signature.add("out", name_of(parts[0].out->dtype())).carry(std::as_bytes(std::span(&size, 1)));
      compare_tokens(call, signature, options.same_tokens, x, [](int64_t /*token*/) { return 0; });
    });
    run_linear(call, parts, x, options.same_tokens);
  });
}

void Linear::unpack(const TensorView& out, std::int64_t first_row) const {
  require(impl_ != nullptr, "this Linear has been moved from");
  Group& group = Group::of(impl_->team);
  group.job().check_usable();
  impl_->weights.unpack(group.job().pool(), out, 0, first_row,
                        slice_of(impl_->outputs, group.size(), group.rank()).first);
}

Dims Linear::shape() const {
  require(impl_ != nullptr, "this Linear has been moved from");
  return {impl_->outputs, impl_->weights.plan().inputs};
}

std::int64_t Linear::weight_bytes() const { return impl_ ? impl_->weights.bytes() : 0; }

}  // namespace symfuse
