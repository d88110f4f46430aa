#include "job/weights.h"

namespace symfuse::llama {

void together(const Team& team, std::string_view what, const std::function<void()>& step) {
  try {
    step();
  } catch (const std::exception& error) {
    team.refuse(what, error.what());
  }
  team.barrier();
}

Weights::Weights(const Team& world) : world_(world), alone_(world.split(world.pe()).value()), courier_(world) {}

std::vector<RowRange> Weights::slices_of(int64_t outputs, const Placement& placement) const {
  const RowRange own = local_rows(world_, outputs, placement);
  std::vector<RowRange> all(world_.size());
  world_.all_gather({all.data(), DType::kInt64, {world_.size(), 2}}, {&own, DType::kInt64, {2}});
  return all;
}

ConstTensorView Weights::receive(std::span<const RowRange> rows, const Runs& first_rows,
                                 std::vector<std::byte>& storage) const {
  const bool leads = world_.pe() == 0;
  const auto [first, matrices, row_bytes, stride] = first_rows;
  const Dims shape{matrices, rows[world_.pe()].count, row_bytes};
  together(world_, "loading", [&] { storage.resize(leads ? 0 : shape[0] * shape[1] * shape[2]); });
  const auto slice_of = [&, all = first_rows](int pe) {
    return Runs{leads ? all.first + rows[pe].first * all.bytes : nullptr, all.count, rows[pe].count * all.bytes,
                all.stride};
  };
  courier_.hand_out(slice_of, storage);
  if (leads) return {first, DType::kUInt8, shape, {stride, row_bytes, 1}};
  return {storage.data(), DType::kUInt8, shape};
}

void Weights::pack(const Pack& order, const std::byte* rows, int64_t matrix_stride) {
  const Runs first_rows{rows, order.matrices, order.row_bytes, matrix_stride};
  order.layout == Layout::kDense ? pack_dense(order, first_rows) : pack_stack(order, first_rows);
}

void Weights::pack_dense(const Pack& order, const Runs& first_rows) {
  std::vector<RowRange> rows(world_.size(), {0, order.holder == Holder::kAll ? order.outputs : 0});
  rows[0].count = order.outputs;
  if (order.holder == Holder::kSplit) rows = slices_of(order.outputs, Placement::sliced());
  std::vector<std::byte> storage;
  const ConstTensorView own = receive(rows, first_rows, storage);
  const auto pack_for = [&](const Team& team) {
    const Weight matrix{.data = {own.data(), DType::kUInt8, {own.size(1), own.size(2)}}, .format = order.format.data()};
    const LinearConfig config{.quantize_activations = true, .name = order.name.data(), .outputs = order.outputs};
    dense_.insert_or_assign(order.id, Linear(team, matrix, config));
  };
  if (order.holder == Holder::kSplit) {
    sliced_.insert(order.id);
    return pack_for(world_);
  }
  together(world_, "packing", [&] {
    if (own.size(1) > 0) pack_for(alone_);
  });
}

void Weights::pack_stack(const Pack& order, const Runs& first_rows) {
  Stack stack{.own = {},
              .parts = {},
              .outputs = order.outputs,
              .placement = Placement::sliced().rotated(order.turn),
              .name = order.name.data()};
  std::vector<std::byte> storage;
  ConstTensorView own;
  if (order.layout == Layout::kExperts) {
    stack.parts = slices_of(order.outputs, stack.placement);
    own = receive(stack.parts, first_rows, storage);
  } else {
    for (int pe = 0; pe < world_.size(); ++pe) stack.parts.push_back(share_of(order.matrices, world_.size(), pe));
    const int64_t matrix_bytes = order.outputs * order.row_bytes;  // Each travels as one long row.
    own = receive(stack.parts, {first_rows.first, 1, matrix_bytes, 0}, storage);
    own = {own.data(), DType::kUInt8, {own.size(1), order.outputs, order.row_bytes}};
  }
  together(world_, "packing", [&] {
    if (own.size(0) == 0) return;
    stack.own = GroupedMatmul(world_, {.data = own, .format = order.format.data()}, {.quantize_activations = true});
  });
  stacks_.insert_or_assign(order.id, std::move(stack));
}

void Weights::fuse(const Fuse& order, const Biases& biases, Attachment& attachment) {
  constexpr int64_t kFloat = sizeof(float);
  std::array<std::vector<float>, 3> factors;
  attachment.take(factors[0], factors[1], factors[2]);
  std::array<std::vector<std::byte>, 3> storage;
  const auto projection = [&](const Fuse::Projection& part, int index) {
    const Stack& stack = stacks_.at(part.id);
    if (!part.biased) return PackedExperts::Projection{*stack.own, {}, factors[index]};
    const ConstTensorView& whole = biases[index];
    const Runs first_rows{static_cast<const std::byte*>(whole.data()), stack.own->shape()[0], kFloat,
                          whole.stride(0) * kFloat};
    const ConstTensorView own = receive(stack.parts, first_rows, storage[index]);
    return PackedExperts::Projection{
        *stack.own,
        {own.data(), DType::kFloat32, {own.size(0), own.size(1)}, {own.stride(0) / kFloat, 1}},
        factors[index]};
  };
  const PackedExperts experts{order.gate ? std::optional(projection(*order.gate, 0)) : std::nullopt,
                              projection(order.up, 1), projection(order.down, 2)};
  const Stack& down = stacks_.at(order.down.id);
  const MoeConfig config{.num_experts = down.own->shape()[0],
                         .hidden_size = down.outputs,
                         .intermediate_size = down.own->shape()[2],
                         .dtype = DType::kFloat32,
                         .placement = down.placement,
                         .quantize_activations = true,
                         .activation = order.activation,
                         .limit = order.limit,
                         .alpha = order.alpha,
                         .name = down.name};
  layers_.insert_or_assign(order.down.id, MoeLayer::from_packed(world_, config, experts));
}

void Weights::drop(Id id) {
  layers_.erase(id);
  stacks_.erase(id);
  dense_.erase(id);
  sliced_.erase(id);
}

int64_t Weights::bytes() const {
  int64_t bytes = 0;
  for (const auto& [id, layer] : dense_) bytes += layer.weight_bytes();
  for (const auto& [id, stack] : stacks_) bytes += stack.own ? stack.own->weight_bytes() : 0;
  return bytes;
}

}  // namespace symfuse::llama
