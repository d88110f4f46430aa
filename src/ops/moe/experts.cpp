#include "ops/moe/experts.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/isa.h"

namespace symfuse::detail {

Experts::Experts(Job& job, const MoeConfig& config, const MoeWeights& weights, Arithmetic arithmetic)
    : table_(&job.kernels()),
      pool_(&job.pool()),
      trace_(job.trace()),
      dtype_(config.dtype),
      int8_(arithmetic == Arithmetic::kInt8),
      hidden_(config.hidden_size),
      intermediate_(config.intermediate_size) {
  if (weights.gate_up.data.rank() == 0 || weights.gate_up.data.size(0) == 0) return;
  gate_up_.pack(*table_, job.pool(), weights.gate_up.data, weights.gate_up.scales, {.quantize = int8_, .gated = true});
  down_.pack(*table_, job.pool(), weights.down.data, weights.down.scales, {.quantize = int8_});
}

float Experts::scale_of(const std::byte* row, int64_t width) {
  float scale = 0;
  std::memcpy(&scale, row + scale_offset(width), sizeof scale);
  return scale;
}

void Experts::quantize(const FloatKernels& kernels, std::byte* out, const std::byte* row, int64_t width) {
  const float scale = kernels.quantize(reinterpret_cast<std::int8_t*>(out), row, width);
  std::memcpy(out + scale_offset(width), &scale, sizeof scale);
}

const std::byte* Experts::encode(const std::byte* row, std::byte* scratch) const {
  if (!int8_) return row;
  quantize(kernels_for(*table_, dtype_), scratch, row, hidden_);
  return scratch;
}

/// With int8 weights a row is fp32 until its largest value is known, and is then quantized in place.
int64_t Experts::intermediate_bytes() const {
  return round_up(int8_ ? 4 * intermediate_ + 4 : size_of(dtype_) * intermediate_, kCacheLine);
}

int64_t Experts::wave_rows() const {
  // Enough for every thread to have several tasks, and little enough to stay in the last-level cache.
  const int64_t budget = std::min(4 * kMiB * pool_->threads(), 32 * kMiB);
  return std::max(kBlockRows, budget / (intermediate_bytes() + result_bytes()));
}

void Experts::run(const Wave& wave, Intermediates& intermediates, FunctionRef<void()> poll) const {
  const int64_t stride = intermediate_bytes();
  const auto count = std::ssize(wave.tokens);
  intermediates.memory.reserve(wave_rows() * stride, "the experts' intermediate rows");
  intermediates.rows.resize(std::max<std::size_t>(intermediates.rows.size(), wave_rows()));
  const auto middle = [&](int64_t row) { return intermediates.memory.data() + row * stride; };
  for (int64_t row = 0; row < count; ++row) intermediates.rows[row] = middle(row);

  const DType middle_type = int8_ ? DType::kFloat32 : dtype_;
  const FloatKernels& middle_kernels = kernels_for(*table_, middle_type);
  const int64_t middle_size = size_of(middle_type);
  multiply(wave, wave.tokens, gate_up_, poll,
           [&](const PackedPanels& weights, int64_t row, Range columns, std::byte* sums) {
             if (int8_) {
               table_->dequantize_round11(sums, weights.scales + columns.first, scale_of(wave.tokens[row], hidden_),
                                          columns.count);
             }
             auto* const values = reinterpret_cast<float*>(sums);
             table_->swiglu(values, columns.count);
             const int64_t first = columns.first / 2;
             middle_kernels.narrow(middle(row) + first * middle_size, values,
                                   std::min(columns.count / 2, intermediate_ - first));
           });

  if (int8_) {
    pool_->parallel_ranges(count, 64 * kKiB / stride, [&](Range rows, std::byte* /*scratch*/) {
      for (int64_t row = rows.first; row < rows.end(); ++row)
        quantize(middle_kernels, middle(row), middle(row), intermediate_);
    });
  }

  const FloatKernels& result_kernels = kernels_for(*table_, dtype_);
  const int64_t result_size = size_of(dtype_);
  multiply(wave, intermediates.rows, down_, poll,
           [&](const PackedPanels& weights, int64_t row, Range columns, std::byte* sums) {
             if (int8_)
               table_->dequantize(sums, weights.scales + columns.first, scale_of(middle(row), intermediate_),
                                  columns.count);
             result_kernels.narrow(wave.results[row] + columns.first * result_size, reinterpret_cast<float*>(sums),
                                   std::min(columns.count, hidden_ - columns.first));
           });
}

void Experts::multiply(const Wave& wave, std::span<const std::byte* const> rows, const PackedWeights& weights,
                       FunctionRef<void()> poll, Finish finish) const {
  for_each_task(
      *pool_, std::ssize(wave.blocks), weights.columns(), [&](int64_t index, Range columns, std::byte* scratch) {
        poll();
        const Traced traced(trace_, Activity::kCompute, &weights == &gate_up_ ? "gate and up" : "down");
        const Block& block = wave.blocks[index];
        const PackedPanels matrix = weights.matrix(block.expert);
        const Sums sums = multiply_block(rows.subspan(block.rows.first, block.rows.count), matrix, columns, scratch);
        for (int64_t row = 0; row < block.rows.count; ++row)
          finish(matrix, block.rows.first + row, columns, sums.row(row));
      });
}

}  // namespace symfuse::detail
