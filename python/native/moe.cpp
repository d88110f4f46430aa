// The MoE layer, and dispatch and combine.

#include "array.h"
#include "placement.h"
#include "team.h"
#include "weight.h"

namespace symfuse::python {
namespace {

struct LayerHandle {
  std::shared_ptr<Job> job;
  MoeLayer layer;
  const MoeStats* stats = nullptr;
};

struct DispatcherHandle {
  std::shared_ptr<Job> job;
  Dispatcher dispatcher;
};

MoeConfig layer_config(const nb::dict& options) {
  const auto option = [&](auto convert, const char* name) { return convert(name, options[name]); };
  return {.num_experts = option(integer<int64_t>, "num_experts"),
          .hidden_size = option(integer<int64_t>, "hidden_size"),
          .intermediate_size = option(integer<int64_t>, "intermediate_size"),
          .dtype = option(dtype, "dtype"),
          .quantize = quantization(options["quantize"]),
          .placement = read_placement(options["placement"]),
          .quantize_activations = option(boolean, "quantize_activations"),
          .arithmetic = arithmetic_of(options["arithmetic"]),
          .activation = choice<Activation>("activation", options["activation"],
                                           {"silu", "gelu", "gelu_tanh", "relu", "gpt_oss", "relu_squared"}),
          .limit = unless_none(real, "limit", options["limit"]),
          .alpha = unless_none(real, "alpha", options["alpha"]),
          .weighting = choice<Weighting>("weighting", options["weighting"], {"output", "input"}),
          .name = option(text, "name")};
}

/// How the rows of the matrices are arranged, without any matrices.
MoeWeights arrangement(const nb::dict& options) {
  return {.interleaved = boolean("interleaved", options["interleaved"]),
          .only_local_rows = boolean("only_local_rows", options["only_local_rows"])};
}

/// `matrices` has a weight for some of the fields of `MoeWeights`, by their names.
MoeWeights read_experts(HeldWeights& held, const nb::dict& matrices, MoeWeights weights) {
  const auto read = [&](const char* name) {
    return matrices.contains(name) ? held.read(name, matrices[name]) : Weight{};
  };
  weights.gate_up = read("gate_up");
  weights.down = read("down");
  weights.gate = read("gate");
  weights.up = read("up");
  return weights;
}

LayerHandle make_layer(const TeamHandle& team, const nb::dict& matrices, const nb::dict& options) {
  const MoeConfig config = layer_config(options);
  HeldWeights held;
  const MoeWeights weights = read_experts(held, matrices, arrangement(options));
  return {team.job, unlocked([&] { return MoeLayer(team.team, config, weights); })};
}

/// `loader` returns an expert's matrices, or as bytes the reason why it cannot. A pending exception would look like
/// Ctrl-C to the wait that tells the peers, and fail the job.
LayerHandle load_layer(const TeamHandle& team, nb::handle loader, const nb::dict& options) {
  const MoeConfig config = layer_config(options);
  const MoeWeights arranged = arrangement(options);
  HeldWeights held;
  const auto load = [&](int64_t expert) {
    const nb::gil_scoped_acquire lock;
    held.release();
    const nb::object loaded = loader(expert);
    if (nb::isinstance<nb::bytes>(loaded))
      throw Error(ErrorCode::kInvalidArgument, nb::borrow<nb::bytes>(loaded).c_str());
    try {
      return read_experts(held, nb::cast<nb::dict>(loaded), arranged);
    } catch (const BadArgument& error) {
      throw Error(ErrorCode::kInvalidArgument, error.what());
    }
  };
  return {team.job, unlocked([&] { return MoeLayer::load(team.team, config, load); })};
}

nb::object forward(LayerHandle& self, nb::handle out, nb::handle x, nb::handle expert_ids, nb::handle expert_weights,
                   nb::handle capacity, nb::handle same_tokens) {
  Array tokens("x", x);
  const MoeOptions options{.capacity = integer("capacity", capacity),
                           .stream = tokens.stream(),
                           .same_tokens = boolean("same_tokens", same_tokens)};
  Array ids("expert_ids", expert_ids);
  Array weights("expert_weights", expert_weights);
  Array output = tokens.result(out);
  for (const Array* other : {&ids, &weights, &output}) check_batch(tokens, *other);
  const TensorView views[] = {output.rows(), tokens.rows(), ids.matrix(), weights.matrix()};
  self.stats = unlocked([&] { return &self.layer.forward(views[0], views[1], views[2], views[3], options); });
  return output.finish();
}

nb::object stats(const LayerHandle& self) {
  if (self.stats == nullptr) return nb::none();
  return nb::make_tuple(to_list(self.stats->rows_per_expert), self.stats->dropped_slots, self.stats->rounds,
                        self.stats->weight_bytes_read);
}

int64_t weight_bytes(const LayerHandle& self) { return self.layer.weight_bytes(); }

DispatcherHandle make_dispatcher(const TeamHandle& team, nb::handle num_experts, nb::handle hidden_size,
                                 nb::handle type, nb::handle placement) {
  const DispatchConfig config{.num_experts = integer("num_experts", num_experts),
                              .hidden_size = integer("hidden_size", hidden_size),
                              .dtype = dtype("dtype", type),
                              .placement = read_placement(placement)};
  return {team.job, unlocked([&] { return Dispatcher(team.team, config); })};
}

/// The rows are copied, since the next call may free the dispatcher's own.
nb::tuple dispatch(DispatcherHandle& self, nb::handle x, nb::handle expert_ids, nb::handle capacity) {
  const MoeOptions options{.capacity = integer("capacity", capacity)};
  Array tokens("x", x);
  Array ids("expert_ids", expert_ids);
  check_batch(tokens, ids);
  const TensorView views[] = {tokens.rows(), ids.matrix()};
  const Dispatched arrived = unlocked([&] { return self.dispatcher.dispatch(views[0], views[1], options); });
  const auto copied = [&](const ConstTensorView& view) {
    Array copy = tokens.result(nb::none(), view.shape(), view.dtype());
    const std::span<std::byte> bytes = copy.bytes();
    std::copy_n(static_cast<const std::byte*>(view.data()), bytes.size(), bytes.data());
    return copy.finish();
  };
  return nb::make_tuple(copied(arrived.tokens), copied(arrived.expert_offsets), arrived.dropped_slots);
}

nb::object combine(DispatcherHandle& self, nb::handle out, nb::handle results, nb::handle expert_weights) {
  Array rows("results", results);
  Array weights("expert_weights", expert_weights);
  const TensorView slots = weights.matrix();
  Array output = rows.result(out, with_last(weights.view().shape(), rows.rows().size(1)));
  check_batch(weights, output);
  const TensorView views[] = {output.rows(), rows.rows(), slots};
  unlocked([&] { self.dispatcher.combine(views[0], views[1], views[2]); });
  return output.finish();
}

}  // namespace

void bind_moe(nb::module_& module) {
  const nb::class_<LayerHandle> layer(module, "Layer");
  const nb::class_<DispatcherHandle> dispatcher(module, "Dispatcher");
  define(module, "make_layer", make_layer);
  define(module, "load_layer", load_layer);
  define(module, "forward", forward);
  define(module, "stats", stats);
  define(module, "weight_bytes", weight_bytes);
  define(module, "make_dispatcher", make_dispatcher);
  define(module, "dispatch", dispatch);
  define(module, "combine", combine);
}

}  // namespace symfuse::python
