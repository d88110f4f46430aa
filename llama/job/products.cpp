#include "job/products.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "job/arrays.h"

namespace symfuse::llama {
namespace {

constexpr int64_t kFloat = sizeof(float);

/// From this many tokens on, a call for each head costs less than copying its rows together.
constexpr int64_t kTokensForACall = 32;

std::byte* row_of(const Array& array, int64_t row) {
  const auto [width, n1, n2, n3] = array.sizes;
  return reinterpret_cast<std::byte*>(array.data) + row % n1 * array.strides[1] + row / n1 % n2 * array.strides[2] +
         row / n1 / n2 * array.strides[3];
}

/// The bytes from each row to the next, if that is the same for all and they do not overlap.
std::optional<int64_t> row_step(const Array& array) {
  const int64_t row_bytes = array.sizes[0] * size_of(array.type);
  std::optional<int64_t> step;
  for (int64_t axis = 1, rows = 1; axis < 4; rows *= array.sizes[axis++]) {
    if (array.sizes[axis] == 1) continue;
    if (array.strides[axis] < row_bytes || (step && array.strides[axis] != *step * rows)) return std::nullopt;
    step = step.value_or(array.strides[axis]);
  }
  return step.value_or(row_bytes);
}

TensorView results_at(Address out, RowRange rows, int64_t width) {
  return {rows.count > 0 ? reinterpret_cast<float*>(out) + rows.first * width : nullptr, {rows.count, width}};
}

/// The slots of all tokens that have an expert, in the order of the experts.
std::vector<int64_t> sort_slots(const Array& ids, int64_t experts, std::vector<int64_t>& offsets) {
  const int64_t slots = ids.sizes[0] * ids.sizes[1];
  const auto id_of = [&](int64_t slot) { return expert_at(ids, slot / ids.sizes[0], slot % ids.sizes[0], experts); };
  offsets.assign(experts + 1, 0);
  for (int64_t slot = 0; slot < slots; ++slot) {
    if (const std::int32_t id = id_of(slot); id >= 0) ++offsets[id + 1];
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  std::vector<int64_t> sorted(offsets.back());
  std::vector<int64_t> next = offsets;
  for (int64_t slot = 0; slot < slots; ++slot) {
    if (id_of(slot) >= 0) sorted[next[id_of(slot)]++] = slot;
  }
  return sorted;
}

}  // namespace

RowRange Products::own_rows(const Array& array, Holder holder, int64_t tokens) const {
  if (holder != Holder::kSplit) return {0, holder == Holder::kAll || world_.pe() == 0 ? array.rows() : 0};
  const RowRange own = share_of(tokens, world_.size(), world_.pe());
  return {own.first * (array.rows() / tokens), own.count * (array.rows() / tokens)};
}

ConstTensorView Products::rows_of(const Array& array, RowRange rows) {
  if (rows.count == 0) return {nullptr, array.type, {0, array.sizes[0]}};
  const std::optional<int64_t> step = row_step(array);
  if (!step || array.strides[0] != size_of(array.type))
    return copy_rows(array, rows.count, [&](int64_t i) { return rows.first + i; });
  return {row_of(array, rows.first), array.type, {rows.count, array.sizes[0]}, {*step / size_of(array.type), 1}};
}

ConstTensorView Products::copy_rows(const Array& array, int64_t count, const std::function<int64_t(int64_t)>& row_at) {
  const int64_t size = size_of(array.type);
  const int64_t row_bytes = array.sizes[0] * size;
  const int64_t piece = array.strides[0] == size ? row_bytes : size;
  std::byte* out = make_room(rows_, count * row_bytes);
  for (int64_t i = 0; i < count; ++i) {
    const std::byte* from = row_of(array, row_at(i));
    for (const std::byte* const end = out + row_bytes; out < end; out += piece, from += array.strides[0])
      std::memcpy(out, from, piece);
  }
  return {rows_.data(), array.type, {count, array.sizes[0]}};
}

void Products::run(const Multiply& step, int64_t tokens) {
  const RowRange rows = own_rows(step.x, step.holder, tokens);
  if (rows.count == 0 && !weights_.is_sliced(step.weights[0])) return;
  outputs_.clear();
  for (int i = 0; i < step.count; ++i) {
    const Linear& layer = weights_.dense(step.weights[i]);
    outputs_.push_back({layer, results_at(step.outs[i], rows, layer.shape()[0])});
  }
  Linear::forward_together(outputs_, rows_of(step.x, rows), {.same_tokens = step.holder == Holder::kAll});
}

void Products::run(const Forward& step, int64_t tokens) {
  const RowRange rows = own_rows(step.x, step.holder, tokens);
  const int64_t slots = step.slots;
  const int64_t experts = weights_.stack(step.layer).own->shape()[0];
  // They are copies: ggml expects the inputs to have been read before the output is written, and may overlap them.
  std::int32_t* const ids = make_room(ids_, rows.count * slots);
  float* const weights = make_room(routing_weights_, rows.count * slots);
  for (int64_t i = 0; i < rows.count * slots; ++i) {
    const int64_t token = rows.first + i / slots;
    ids[i] = expert_at(step.ids, token, i % slots, experts);
    weights[i] = weight_at(step.weights, token, i % slots);
  }
  const ConstTensorView x = step.out_overlaps_x
                                ? copy_rows(step.x, rows.count, [&](int64_t i) { return rows.first + i; })
                                : rows_of(step.x, rows);
  weights_.layer(step.layer)
      .forward(results_at(step.out, rows, step.x.sizes[0]), x, {ids, {rows.count, slots}},
               {weights, {rows.count, slots}}, {.same_tokens = step.holder == Holder::kAll});
}

void Products::run(const MultiplyHeads& step) {
  const Weights::Stack& stack = weights_.stack(step.weight);
  const auto [inputs, in_a_slice, heads, slices] = step.x.sizes;
  const int64_t tokens = in_a_slice * slices;
  Array by_head = step.x;
  std::swap(by_head.sizes[2], by_head.sizes[3]);
  std::swap(by_head.strides[2], by_head.strides[3]);

  // The results are [head] [slice] [token]. With one slice, that is the order of the output.
  auto* const out = reinterpret_cast<float*>(step.out);
  float* const results = slices == 1 ? out : make_room(results_, heads * tokens * stack.outputs);
  const RowRange own = stack.parts[world_.pe()];
  const int64_t at_once = tokens < kTokensForACall ? own.count : 1;
  offsets_.resize(own.count + 1);
  for (int64_t first = own.first; first < own.first + own.count; first += at_once) {
    for (int64_t i = 0; i <= own.count; ++i)
      offsets_[i] = std::clamp<int64_t>(own.first + i - first, 0, at_once) * tokens;
    Array some = by_head;
    some.data += first * some.strides[3];
    some.sizes[3] = at_once;
    stack.own->forward({results + first * tokens * stack.outputs, {some.rows(), stack.outputs}},
                       rows_of(some, {0, some.rows()}), offsets_);
  }
  gather_in_place(world_, results, tokens * stack.outputs * kFloat, [&](int pe) { return stack.parts[pe].count; });

  const int64_t piece = in_a_slice * stack.outputs;
  for (int64_t i = 0; i < heads * slices && slices > 1; ++i)
    std::copy_n(results + i * piece, piece, out + (i % slices * heads + i / slices) * piece);
}

void Products::run(const MultiplyRouted& step) {
  const Weights::Stack& stack = weights_.stack(step.weight);
  const std::vector<int64_t> sorted = sort_slots(step.ids, stack.own->shape()[0], offsets_);
  const int64_t count = std::ssize(sorted);
  const int64_t slots = step.ids.sizes[0];
  const int64_t rows_in_a_token = step.x.sizes[1];
  const auto row_at = [&](int64_t i) {
    return sorted[i] / slots * rows_in_a_token + sorted[i] % slots % rows_in_a_token;
  };

  // The results are [PE] [sorted slot] [that PE's columns].
  float* const results = make_room(results_, count * stack.outputs);
  if (const RowRange own = stack.parts[world_.pe()]; own.count > 0)
    stack.own->forward({results + count * own.first, {count, own.count}}, copy_rows(step.x, count, row_at), offsets_);
  gather_in_place(world_, results, count * kFloat, [&](int pe) { return stack.parts[pe].count; });

  for (int64_t slot = 0; slot < step.out.rows() && count < step.out.rows(); ++slot)
    std::memset(row_of(step.out, slot), 0, stack.outputs * kFloat);
  for (const auto [first, width] : stack.parts) {
    for (int64_t i = 0; i < count && width > 0; ++i)
      std::memcpy(row_of(step.out, sorted[i]) + first * kFloat, results + count * first + i * width, width * kFloat);
  }
}

}  // namespace symfuse::llama
