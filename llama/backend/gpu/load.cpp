#include "backend/gpu/load.h"

#include <algorithm>
#include <cstring>

#include "backend/resident.h"
#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

/// A load's rows are multiplied in parts of this size, which bounds the memory for what lies between the products.
constexpr std::size_t kBytesOfAPart = 16 << 20;
/// More than a block's nodes and their inputs, and than the nodes that add one of a token's results.
constexpr std::size_t kTensorsOfAPart = 96;
constexpr std::size_t kTensorsOfASlot = 8;

}  // namespace

void unpack_load(Leader& leader, const MoeBlock& block, Experts experts, std::byte* weights) {
  for (const ggml_tensor* const stack : block.stacks) {
    const std::size_t bytes = stack->nb[2];
    for (const Expert& expert : experts) {
      packed(stack)->unpack(leader, *stack, {weights, bytes}, static_cast<int64_t>(expert.id * bytes));
      weights += bytes;
    }
  }
}

LoadGraph::LoadGraph(const MoeBlock& block, Experts experts, ggml_tensor* x, ggml_tensor* sum)
    : block_(block), experts_(experts), x_(x), sum_(sum) {
  std::vector<Row> rows;
  for (std::int32_t expert = 0; expert < std::ssize(experts); ++expert) {
    for (const Expert::Slot& slot : experts[expert].slots) rows.push_back({slot, expert, 0});
  }
  const std::size_t in_a_part = kBytesOfAPart / x->nb[1] + 1;
  const std::size_t tensors = (rows.size() / in_a_part + 1) * (kTensorsOfAPart + kTensorsOfASlot * block.slots);
  context_.reset(ggml_init(
      {tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(tensors, false), nullptr, /*no_alloc=*/true}));
  graph_ = ggml_new_graph_custom(context_.get(), tensors, false);

  for (const ggml_tensor* const stack : block.stacks) {
    ggml_tensor* const some = input(stack->type, {stack->ne[0], stack->ne[1], std::ssize(experts)}, nullptr);
    weights_[stack] = ggml_set_name(some, stack->name);
  }
  for (std::size_t first = 0; first < rows.size(); first += in_a_part)
    add_part(std::span(rows).subspan(first, std::min(in_a_part, rows.size() - first)));
}

ggml_tensor* LoadGraph::input(ggml_type type, std::array<int64_t, 3> sizes, const void* data) {
  ggml_tensor* const tensor = ggml_new_tensor(context_.get(), type, 3, sizes.data());
  ggml_set_input(tensor);
  // This keeps its memory from being used again. A GPU may fuse steps, and write their result while it still reads.
  ggml_set_output(tensor);
  return inputs_.emplace_back(tensor, data).first;
}

template <class Get>
ggml_tensor* LoadGraph::input_by_row(std::span<const Row> rows, int axis, Get get) {
  using Value = std::invoke_result_t<Get, Row>;
  auto* const values = reinterpret_cast<Value*>(storage_.emplace_back(rows.size() * sizeof(Value)).data());
  std::ranges::transform(rows, values, get);
  std::array<int64_t, 3> sizes{1, 1, 1};
  sizes.at(axis) = std::ssize(rows);
  return input(std::is_same_v<Value, float> ? GGML_TYPE_F32 : GGML_TYPE_I32, sizes, values);
}

/// ggml cannot add two rows to one token's sum in one step. So the tokens' first rows go together, then their second.
void LoadGraph::add_part(std::span<Row> rows) {
  std::vector<int> seen(x_->ne[1]);
  for (Row& row : rows) row.earlier = seen[row.slot.token]++;
  std::ranges::stable_sort(rows, {}, &Row::earlier);

  ggml_context* const context = context_.get();
  const int64_t hidden = x_->ne[0];
  const auto token_of = [](const Row& row) { return row.slot.token; };
  ggml_tensor* const x = ggml_get_rows(context, x_, input_by_row(rows, 0, token_of));
  copies_ = {{block_.x, ggml_reshape_3d(context, x, hidden, 1, std::ssize(rows))},
             {block_.ids, input_by_row(rows, 1, [](const Row& row) { return row.expert; })}};
  ggml_tensor* const results = copy_of(block_.results, rows);

  for (std::size_t first = 0; first < rows.size();) {
    const std::span<const Row> step = std::ranges::equal_range(rows, rows[first].earlier, {}, &Row::earlier);
    ggml_tensor* const tokens = input_by_row(step, 0, token_of);
    ggml_tensor* const terms =
        ggml_view_2d(context, results, hidden, std::ssize(step), results->nb[2], first * results->nb[2]);
    sum_ = ggml_set_rows(context, sum_, ggml_add(context, ggml_get_rows(context, sum_, tokens), terms), tokens);
    ggml_build_forward_expand(graph_, sum_);
    first += step.size();
  }
}

ggml_tensor* LoadGraph::biases_of(const ggml_tensor& all) {
  ggml_tensor*& some = weights_[&all];
  if (some != nullptr) return some;
  std::vector<std::byte>& bytes = storage_.emplace_back();
  for (const Expert& expert : experts_) {
    const std::byte* const row = static_cast<const std::byte*>(all.data) + expert.id * all.nb[1];
    bytes.insert(bytes.end(), row, row + all.nb[1]);
  }
  return some = input(GGML_TYPE_F32, {all.ne[0], std::ssize(experts_), 1}, bytes.data());
}

/// The block's nodes are [width, slots, tokens], and their copies [width, 1, rows].
ggml_tensor* LoadGraph::copy_of(const ggml_tensor* node, std::span<const Row> rows) {
  if (const auto found = weights_.find(node); found != weights_.end()) return found->second;
  ggml_tensor*& copy = copies_[node];
  if (copy != nullptr) return copy;
  if (node == block_.weights) return copy = input_by_row(rows, 2, [](const Row& row) { return row.slot.weight; });
  if (const ggml_tensor* const scales = picked_scales(*node)) {
    const auto* const factors = static_cast<const float*>(scales->data);
    return copy = input_by_row(rows, 2, [&](const Row& row) { return factors[experts_[row.expert].id]; });
  }
  if (node->op == GGML_OP_VIEW) {
    ggml_tensor* const whole = copy_of(node->src[0], rows);
    return copy = ggml_view_3d(context_.get(), whole, node->ne[0], 1, std::ssize(rows), whole->nb[1], whole->nb[2],
                               node->view_offs);
  }
  copy = ggml_new_tensor_3d(context_.get(), GGML_TYPE_F32, node->ne[0], 1, std::ssize(rows));
  copy->op = node->op;
  std::ranges::copy(node->op_params, copy->op_params);
  for (int i = 0; i < GGML_MAX_SRC && node->src[i] != nullptr; ++i)
    copy->src[i] = node->op == GGML_OP_ADD_ID && i == 1 ? biases_of(*node->src[i]) : copy_of(node->src[i], rows);
  return copy;
}

std::size_t LoadGraph::input_bytes() const {
  std::size_t bytes = 0;
  for (const auto& [tensor, values] : inputs_) bytes += ggml_nbytes(tensor);
  return bytes;
}

/// A transfer from memory that is not pinned would wait for the stream.
void LoadGraph::send(ggml_backend_t stream, std::byte* staging) const {
  for (const auto& [tensor, values] : inputs_) {
    const std::size_t bytes = ggml_nbytes(tensor);
    if (values != nullptr) std::memcpy(staging, values, bytes);
    ggml_backend_tensor_set_async(stream, tensor, staging, 0, bytes);
    staging += bytes;
  }
}

}  // namespace symfuse::llama
