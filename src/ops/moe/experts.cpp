#include "ops/moe/experts.h"

#include "ops/moe/check.h"

namespace symfuse::detail {

StackPlan Experts::plan(const ExpertKinds& kinds, int index, int64_t experts, Widths widths) const {
  const bool is_down = index == kinds.count - 1;
  return {kinds.entries[index].kind, experts, is_down ? widths.hidden : widths.intermediate,
          is_down ? config_.intermediate_size : config_.hidden_size, config_.quantize_activations};
}

double Experts::bytes_for(const ExpertKinds& kinds, int64_t experts, Widths widths) const {
  double bytes = 0;
  for (int i = 0; i < kinds.count; ++i)
    bytes += PackedWeights::bytes_for(job_.kernels(), plan(kinds, i, experts, widths));
  return bytes;
}

void Experts::reserve(const ExpertKinds& kinds, int64_t experts, Widths widths) {
  stacks_.resize(kinds.count);
  for (int i = 0; i < kinds.count; ++i)
    stacks_[i].reserve(job_.kernels(), job_.pool(), plan(kinds, i, experts, widths));
}

void Experts::pack(int64_t first, const Projections& projections) {
  for (std::size_t i = 0; i < projections.size(); ++i) stacks_[i].pack(job_.pool(), first, projections[i]);
}

int64_t Experts::weight_bytes() const {
  int64_t bytes = 0;
  for (const PackedWeights& stack : stacks_) bytes += stack.bytes();
  return bytes;
}

RowEncoder Experts::tokens() const {
  const Encoding of_gate = stacks_.front().early_encoding();
  const Encoding of_up = stacks_[stacks_.size() - 2].early_encoding();
  return {job_.kernels(), of_gate == of_up ? of_up : Encoding::kFloats, config_.dtype, config_.hidden_size};
}

/// Rows that will be quantized later are not rounded twice: they are fp32 until then.
RowEncoder Experts::intermediates() const {
  const PackedWeights& down = stacks_.back();
  return {job_.kernels(), down.early_encoding() == Encoding::kInt8Blocks ? Encoding::kInt8Blocks : Encoding::kFloats,
          down.encoding() == Encoding::kFloats ? result_type() : DType::kFloat32, config_.intermediate_size};
}

int64_t Experts::activate(const Step& step) const {
  const std::span stacks = std::span(stacks_).first(stacks_.size() - 1);
  const RowEncoder encoder = intermediates();
  const Activate activation = job_.kernels().activations.by_kind[static_cast<int>(config_.activation)];
  const GateOptions options = gate_options(config_);

  const auto block = [&](int64_t index) { return Block{step.blocks[index].rows, stacks, step.blocks[index].expert}; };
  const auto finish = [&](const RowPiece& piece) {
    float* const up = piece.values[stacks.size() - 1];
    activation(piece.values[0], up, options, piece.columns.count);
    encoder.encode_piece(up, piece.columns, step.place(piece.row));
  };
  return job_.multiplier().run(
      {"gate and up", step.rows, std::ssize(step.blocks), block, step.poll, finish, Rounding::kElevenBits},
      step.tracer);
}

int64_t Experts::project_down(const Step& step) const {
  const int64_t size = size_of(result_type());
  const auto narrow = kernels_for(job_.kernels(), result_type()).narrow;

  const auto block = [&](int64_t index) {
    return Block{step.blocks[index].rows, std::span(stacks_).last(1), step.blocks[index].expert};
  };
  const auto finish = [&](const RowPiece& piece) {
    narrow(step.place(piece.row) + piece.columns.first * size, piece.values[0], piece.columns.count);
  };
  return job_.multiplier().run({"down", step.rows, std::ssize(step.blocks), block, step.poll, finish}, step.tracer);
}

}  // namespace symfuse::detail
