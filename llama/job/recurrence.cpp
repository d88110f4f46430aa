#include "job/recurrence.h"

#include <algorithm>

#include <symfuse/recurrent.h>

#include "job/arrays.h"

namespace symfuse::llama {
namespace {

constexpr int64_t kFloat = sizeof(float);

std::byte* row_of(const StateRows& rows, int64_t row) {
  return reinterpret_cast<std::byte*>(rows.first) + row * rows.heads * rows.head_bytes;
}

/// Tokens from `first` on.
template <class Void>
BasicTensorView<Void> tokens_of(const BasicTensorView<Void>& all, int64_t first, int64_t count) {
  using Float = std::conditional_t<std::is_const_v<Void>, const float, float>;
  return {static_cast<Float*>(all.data()) + first * all.stride(1),
          {all.size(0), count, all.size(2), all.size(3)},
          all.strides()};
}

}  // namespace

RowRange Recurrence::own_bytes(const StateRows& rows, Holder holder) const {
  const RowRange heads = share_of(rows.heads, holder == Holder::kSplit ? world_.size() : 1, world_.pe());
  return {heads.first * rows.head_bytes, heads.count * rows.head_bytes};
}

/// A sequence mostly stays in its row, and then nothing is copied.
void Recurrence::run(const PickStates& step) {
  if (step.holder == Holder::kLeader && world_.pe() != 0) return;
  const auto [offset, bytes] = own_bytes(step.states, step.holder);
  const auto own = [&, at = offset](int64_t row) { return row_of(step.states, row) + at; };
  if (step.zeroed >= 0) std::fill_n(own(step.zeroed), bytes, std::byte{0});

  const std::span sources(reinterpret_cast<const std::int32_t*>(step.sources.data), step.sources.sizes[0]);
  spare_.clear();
  for (int64_t row = step.first_row; const int64_t source : sources) {
    if (source != row++) spare_.insert(spare_.end(), own(source), own(source) + bytes);
  }
  const std::byte* moved = spare_.data();
  for (int64_t row = step.first_row; const int64_t source : sources) {
    if (source != row) std::copy_n(std::exchange(moved, moved + bytes), bytes, own(row));
    ++row;
  }
}

void Recurrence::run(const Recur& step) {
  if (step.holder == Holder::kLeader && world_.pe() != 0) return;
  const auto [size, heads, tokens, sequences] = step.out.sizes;
  const TensorView all_out(reinterpret_cast<float*>(step.out.data), {sequences, tokens, heads, size});
  const TensorView state(reinterpret_cast<float*>(row_of(step.states, step.first_row)),
                         {sequences, heads, size, step.states.head_bytes / size / kFloat});
  const auto [offset, bytes] = own_bytes(step.states, step.holder);
  const RecurrentOptions own{RowRange{offset / step.states.head_bytes, bytes / step.states.head_bytes}};

  // llama.cpp keeps the states after the last few tokens too, to go back to if a draft is rejected.
  for (int64_t done = 0, back = step.snapshots - 1; back >= 0; done = tokens - back--) {
    const TensorView out = tokens_of(all_out, done, tokens - back - done);
    const auto input = [&](int index) { return tokens_of(view_of(step.inputs.at(index)), done, out.size(1)); };
    if (step.rule == Recur::Rule::kGatedDelta) {
      gated_delta(world_, out, state, {input(0), input(1), input(2), input(3), input(4)}, own);
    } else {
      const Array& rates = step.inputs[2];
      const ConstTensorView a(reinterpret_cast<const float*>(rates.data), {rates.sizes[1], rates.sizes[0]});
      selective_scan(world_, out, state, {input(0), input(1), a, input(3), input(4)}, own);
    }
    for (int64_t row = step.first_row; row < step.first_row + sequences && back > 0; ++row)
      std::copy_n(row_of(step.states, row) + offset, bytes,
                  row_of(step.states, row + back * step.snapshot_step) + offset);
  }
  if (step.holder == Holder::kSplit) join({step.out.data, heads, size * kFloat}, sequences * tokens, Holder::kAll);
}

void Recurrence::join(const StateRows& rows, int64_t count, Holder to) {
  const auto heads_of = [&](int pe) { return share_of(rows.heads, world_.size(), pe); };
  std::byte* const by_pe = make_room(spare_, count * rows.heads * rows.head_bytes);  // [PE] [row] [its heads].
  const auto for_each_piece = [&](int pe, auto copy) {
    const int64_t offset = heads_of(pe).first * rows.head_bytes;
    const int64_t bytes = heads_of(pe).count * rows.head_bytes;
    for (int64_t row = 0; row < count; ++row)
      copy(row_of(rows, row) + offset, by_pe + count * offset + row * bytes, bytes);
  };
  for_each_piece(world_.pe(),
                 [](std::byte* in_row, std::byte* piece, int64_t bytes) { std::copy_n(in_row, bytes, piece); });
  gather_in_place(world_, by_pe, count * rows.head_bytes, [&](int pe) { return heads_of(pe).count; });
  for (int pe = 0; pe < world_.size() && (to == Holder::kAll || world_.pe() == 0); ++pe) {
    if (pe != world_.pe())
      for_each_piece(pe, [](std::byte* in_row, std::byte* piece, int64_t bytes) { std::copy_n(piece, bytes, in_row); });
  }
}

}  // namespace symfuse::llama
