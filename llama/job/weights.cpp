#include "job/weights.h"

#include <algorithm>

#include "job/arrays.h"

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

ConstTensorView Weights::receive(std::span<const RowRange> rows, const Source& source,
                                 std::vector<std::byte>& storage) const {
  const Runs all = source.first_rows;
  const auto slice_of = [&](int pe) {
    return Runs{all.first != nullptr ? all.first + rows[pe].first * all.bytes : nullptr, all.count,
                rows[pe].count * all.bytes, all.stride};
  };
  const Runs own = slice_of(world_.pe());
  const std::vector<int64_t> is_sent = from_every_pe(world_, own.first == nullptr ? 1 : 0);
  const bool sends = std::ranges::count(is_sent, 1) > 0;
  const auto prepare = [&] {
    if (own.first == nullptr) storage.resize(own.count * own.bytes);
    if (source.window == nullptr) return;
    const int64_t matrix_bytes = (rows.back().first + rows.back().count) * all.bytes;
    source.window->read_ahead(sends && world_.pe() == 0 ? Runs{all.first, all.count, matrix_bytes, all.stride} : own);
  };
  together(world_, "loading", prepare);
  courier_.hand_out([&](int pe) { return is_sent[pe] != 0 ? slice_of(pe) : Runs{}; }, storage);
  const Dims shape{all.count, rows[world_.pe()].count, all.bytes};
  if (own.first == nullptr) return {storage.data(), DType::kUInt8, shape};
  return {own.first, DType::kUInt8, shape, {all.stride, all.bytes, 1}};
}

void Weights::pack(const Pack& order, const std::byte* rows, Attachment& attachment) {
  std::unique_ptr<FileWindow> window;
  if (order.file && is_neighbour(0)) {
    const std::span path = attachment.take_bytes();
    window = FileWindow::open({reinterpret_cast<const char*>(path.data()), path.size()}, *order.file,
                              (order.matrices - 1) * order.matrix_stride + order.outputs * order.row_bytes);
  }
  const Source source{{window ? window->data() : rows, order.matrices, order.row_bytes, order.matrix_stride},
                      window.get()};
  order.layout == Layout::kDense ? pack_dense(order, source) : pack_stack(order, source);
  if (window) window->close();
  last_window_ = std::move(window);
}

void Weights::pack_dense(const Pack& order, const Source& source) {
  std::vector<RowRange> rows(world_.size(), {0, order.holder == Holder::kAll ? order.outputs : 0});
  rows[0].count = order.outputs;
  if (order.holder == Holder::kSplit) rows = slices_of(order.outputs, Placement::sliced());
  std::vector<std::byte> storage;
  const ConstTensorView own = receive(rows, source, storage);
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

void Weights::pack_stack(const Pack& order, const Source& source) {
  Stack stack{.own = {},
              .parts = {},
              .outputs = order.outputs,
              .has_whole_matrices = order.layout == Layout::kHeads,
              .placement = Placement::sliced().rotated(order.turn),
              .name = order.name.data()};
  std::vector<std::byte> storage;
  ConstTensorView own;
  if (order.layout == Layout::kExperts) {
    stack.parts = slices_of(order.outputs, stack.placement);
    own = receive(stack.parts, source, storage);
  } else {
    for (int pe = 0; pe < world_.size(); ++pe) stack.parts.push_back(share_of(order.matrices, world_.size(), pe));
    const int64_t matrix_bytes = order.outputs * order.row_bytes;  // Each travels as one long row.
    own = receive(stack.parts, {{source.first_rows.first, 1, matrix_bytes, 0}, source.window}, storage);
    own = {own.data(), DType::kUInt8, {own.size(1), order.outputs, order.row_bytes}};
  }
  together(world_, "packing", [&] {
    if (own.size(0) == 0) return;
    stack.own = GroupedMatmul(world_, {.data = own, .format = order.format.data()}, {.quantize_activations = true});
  });
  stacks_.insert_or_assign(order.id, std::move(stack));
}

void Weights::unpack(const Unpack& order, std::byte* rows) {
  const auto stack = stacks_.find(order.id);
  const bool is_dense = stack == stacks_.end();
  int64_t matrix = order.matrix;
  RowRange held = world_.pe() == 0 ? order.rows : RowRange{};
  if (is_dense) {
    if (is_sliced(order.id)) held = local_rows(world_, dense(order.id).shape()[0], Placement::sliced());
  } else if (const RowRange part = stack->second.parts[world_.pe()]; stack->second.has_whole_matrices) {
    matrix -= part.first;
    held = 0 <= matrix && matrix < part.count ? order.rows : RowRange{};
  } else {
    held = part;
  }
  const int64_t first = std::max(held.first, order.rows.first);
  const int64_t end = std::min(held.first + held.count, order.rows.first + order.rows.count);
  const int64_t count = std::max<int64_t>(end - first, 0);

  together(world_, "unpacking", [&] {
    if (count == 0) return;
    if (rows == nullptr) rows = make_room(unpacked_, count * order.row_bytes);
    const TensorView own(rows, DType::kUInt8, {count, order.row_bytes});
    is_dense ? dense(order.id).unpack(own, first)
             : stack->second.own->unpack(own, matrix, stack->second.has_whole_matrices ? first : first - held.first);
  });
  gather_to_leader(world_, rows, count * order.row_bytes);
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
    const ConstTensorView own = receive(stack.parts, {first_rows}, storage[index]);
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
  last_window_.reset();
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
