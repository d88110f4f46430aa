#include "ops/moe/experts.h"

#include <algorithm>

#include "ops/moe/check.h"

namespace symfuse::detail {

StackPlan Experts::plan(const ExpertKinds& kinds, int index, int64_t experts) const {
  StackPlan plan{kinds.entries[index].kind, experts, config_.intermediate_size, config_.hidden_size,
                 config_.quantize_activations};
  if (index == kinds.count - 1) std::swap(plan.outputs, plan.inputs);
  return plan;
}

double Experts::bytes_for(const ExpertKinds& kinds, int64_t experts) const {
  double bytes = 0;
  for (int i = 0; i < kinds.count; ++i) bytes += PackedWeights::bytes_for(compute_.kernels, plan(kinds, i, experts));
  return bytes;
}

void Experts::reserve(const ExpertKinds& kinds, int64_t experts) {
  stacks_.resize(kinds.count);
  for (int i = 0; i < kinds.count; ++i) stacks_[i].reserve(compute_.kernels, plan(kinds, i, experts));
}

void Experts::pack(int64_t first, const Projections& projections) {
  for (std::size_t i = 0; i < projections.size(); ++i) {
    const Projection& from = projections[i];
    for (int64_t expert = 0; expert < from.stack.experts(); ++expert)
      stacks_[i].pack(compute_.pool, first + expert, from.stack.matrix(expert), from.first, from.step);
  }
}

int64_t Experts::weight_bytes() const {
  int64_t bytes = 0;
  for (const PackedWeights& stack : stacks_) bytes += stack.bytes();
  return bytes;
}

/// Rows that will be quantized are not rounded twice: they are fp32 until then.
RowEncoder Experts::intermediates() const {
  const Encoding encoding = down().encoding();
  return {compute_.kernels, encoding, encoding == Encoding::kFloats ? config_.dtype : DType::kFloat32,
          config_.intermediate_size};
}

int64_t Experts::intermediate_bytes() const {
  const RowEncoder encoder = intermediates();
  return round_up(std::max(config_.intermediate_size * size_of(encoder.floats()), encoder.bytes()), kCacheLine);
}

int64_t Experts::wave_rows() const {
  // Enough for every thread to have several tasks, and little enough to stay in the last-level cache.
  const int64_t budget = std::min(4 * kMiB * compute_.pool.threads(), 32 * kMiB);
  return std::max(kBlockRows, budget / (intermediate_bytes() + result_bytes()));
}

void Experts::run(const Wave& wave, HeldRows& intermediates, FunctionRef<void()> poll) const {
  const int64_t stride = intermediate_bytes();
  const auto count = std::ssize(wave.tokens);
  intermediates.memory.reserve(wave_rows() * stride, "the experts' intermediate rows");
  intermediates.rows.resize(std::max<std::size_t>(intermediates.rows.size(), wave_rows()));
  std::byte* const first = intermediates.memory.data();
  for (int64_t row = 0; row < count; ++row) intermediates.rows[row] = first + row * stride;

  activate(wave, first, poll);
  if (const RowEncoder encoder = this->intermediates(); encoder.changes_rows()) {
    compute_.pool.parallel_ranges(count, 64 * kKiB / stride, [&](Range rows, std::byte* /*scratch*/) {
      for (int64_t row = rows.first; row < rows.end(); ++row)
        encoder.encode(first + row * stride, first + row * stride);
    });
  }
  project_down(wave, intermediates.rows, poll);
}

void Experts::activate(const Wave& wave, std::byte* intermediate_rows, FunctionRef<void()> poll) const {
  const RowEncoder encoder = tokens();
  const DType type = intermediates().floats();
  const int64_t stride = intermediate_bytes();
  const int64_t size = size_of(type);
  const auto narrow = kernels_for(compute_.kernels, type).narrow;
  const Activate activation = compute_.kernels.activations.by_kind[static_cast<int>(config_.activation)];
  const GateOptions options = gate_options(config_);
  const std::array stacks = {&stacks_[0], &up()};
  const int64_t matrices = std::ssize(stacks_) - 1;

  const GroupedProduct product{
      "gate and up", wave.blocks, {wave.tokens, encoder.type()}, std::span(stacks).first(matrices)};
  product.run(compute_, poll, [&](const BlockSums& sums, int64_t index, int64_t row, Range columns) {
    const auto finish = [&](int64_t matrix) {
      return sums.finish(matrix, index, encoder.scale_of(wave.tokens[row]), wave.factors[row], Rounding::kElevenBits);
    };
    float* const values = finish(matrices - 1);
    activation(matrices > 1 ? finish(0) : values, values, options, columns.count);
    narrow(intermediate_rows + row * stride + columns.first * size, values, columns.count);
  });
}

void Experts::project_down(const Wave& wave, std::span<const std::byte* const> rows, FunctionRef<void()> poll) const {
  const RowEncoder encoder = intermediates();
  const int64_t size = size_of(config_.dtype);
  const auto narrow = kernels_for(compute_.kernels, config_.dtype).narrow;
  const std::array stacks = {&down()};

  const GroupedProduct product{"down", wave.blocks, {rows, encoder.type()}, stacks};
  product.run(compute_, poll, [&](const BlockSums& sums, int64_t index, int64_t row, Range columns) {
    narrow(wave.results[row] + columns.first * size, sums.finish(0, index, encoder.scale_of(rows[row])), columns.count);
  });
}

}  // namespace symfuse::detail
