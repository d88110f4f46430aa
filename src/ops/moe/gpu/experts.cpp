#include "ops/moe/gpu/experts.h"

#include <algorithm>

#include "base/errors.h"
#include "base/resources.h"

namespace symfuse::detail {
namespace {

/// Keeps a batch below the 65536 products that a launch can number.
constexpr int64_t kMostWaveRows = int64_t{1} << 19;

/// All layers of a team share them.
struct WaveBuffers {
  GpuBuffer tokens;
  GpuBuffer sums;
  GpuBuffer gated;
};

/// Queues a wave's GEMMs, from `inputs` into `sums`, and describes the outcome.
task::ExpertSums multiply(GpuCall& gpu, std::span<const ExpertBatch> batches, const task::ExpertRow* rows,
                          const std::byte* inputs, int64_t input_bytes, const GpuWeights& weights, std::byte* sums) {
  const bool int8 = weights.type() == DType::kInt8;
  const int64_t columns = weights.outputs();
  const int64_t stride = input_bytes / size_of(weights.type());
  const int64_t first_row = batches.front().first_row;
  for (const ExpertBatch& batch : batches) {
    const int64_t row = batch.first_row - first_row;
    gpu.queue(task::Gemm{.out = {sums + 4 * row * columns, int8 ? DType::kInt32 : DType::kFloat32, columns},
                         .a = {inputs + row * input_bytes, weights.type(), stride},
                         .b = weights.matrix(batch.experts.first),
                         .rows = batch.height,
                         .columns = columns,
                         .depth = weights.inputs(),
                         .workspace = gpu.gemm_workspace(),
                         .batch = batch.experts.count,
                         .out_step = batch.height * columns,
                         .a_step = batch.height * stride,
                         .b_step = columns * weights.inputs()});
  }
  return {rows,
          batches.back().rows().end() - first_row,
          sums,
          columns,
          weights.scales(),
          int8 ? inputs + weights.inputs() : nullptr,
          input_bytes};
}

}  // namespace

GpuExperts::GpuExperts(Gpu& gpu, const MoeConfig& config, DType type, int64_t experts)
    : dtype_(config.dtype), type_(type), hidden_(config.hidden_size), intermediate_(config.intermediate_size) {
  if (experts == 0) return;
  const double bytes = static_cast<double>(experts) * static_cast<double>(expert_bytes());
  if (const auto room = static_cast<double>(gpus()[gpu.device().index].memory_bytes); bytes > room) {
    fail(ErrorCode::kOutOfMemory, "out of memory: this PE's experts need {}, and {} has {}", format_bytes(bytes),
         to_string(gpu.device()), format_bytes(room));
  }
  gate_up_ = {gpu, type, {experts, 2, intermediate_, hidden_}};
  down_ = {gpu, type, {experts, 1, hidden_, intermediate_}};
}

void GpuExperts::pack(Gpu& gpu, int64_t first, const Projections& projections) {
  gpu.wait_for_all();  // The weights may be on their way on any stream.
  gate_up_.pack(gpu, first, std::span(projections).first(2));
  down_.pack(gpu, first, std::span(projections).last(1));
}

int64_t GpuExperts::row_bytes(int64_t width) const {
  return round_up(task::padded(width) * size_of(type_) + (has_scale() ? 4 : 0), kCacheLine);
}

int64_t GpuExperts::sum_bytes() const { return 4 * std::max(gate_up_.outputs(), down_.outputs()); }

int64_t GpuExperts::wave_rows(const GpuCall& gpu) const {
  const int64_t rows = ceil_div(gpu.scratch_limit(), token_bytes() + sum_bytes() + row_bytes(intermediate_));
  return std::min(round_up(rows, ExpertBatches::kRowStep), kMostWaveRows);
}

task::RowMove GpuExperts::move(const std::byte* row, std::byte* place) const {
  return {row, place, has_scale() ? reinterpret_cast<float*>(place + task::padded(hidden_)) : nullptr};
}

void GpuExperts::encode(GpuCall& gpu, std::span<const task::RowMove> moves) const {
  gpu.queue(task::EncodeRows{gpu.upload(moves), std::ssize(moves), dtype_, 1, hidden_, has_scale()});
}

void GpuExperts::plan(const GpuCall& gpu, ExpertBatches& batches, std::span<const int64_t> rows_per_expert) const {
  batches.plan(rows_per_expert, expert_bytes(), wave_rows(gpu));
}

void GpuExperts::run(GpuCall& gpu, const ExpertBatches& batches, std::span<const task::ExpertRow> rows) const {
  const task::ExpertRow* const table = gpu.upload(rows);
  for (std::span rest = batches.batches(); !rest.empty();) {
    const int64_t first_row = rest.front().first_row;
    std::size_t count = 1;
    while (count < rest.size() && rest[count].rows().end() - first_row <= wave_rows(gpu)) ++count;
    run_wave(gpu, rest.first(count), table + first_row);
    rest = rest.subspan(count);
  }
}

void GpuExperts::run_wave(GpuCall& gpu, std::span<const ExpertBatch> batches, const task::ExpertRow* rows) const {
  const int64_t count = batches.back().rows().end() - batches.front().first_row;
  const int64_t gated_bytes = row_bytes(intermediate_);
  auto& memory = gpu.call().state<WaveBuffers>();
  std::byte* const tokens = memory.tokens.reserve(gpu.gpu(), count * token_bytes(), "the experts' tokens");
  std::byte* const sums = memory.sums.reserve(gpu.gpu(), count * sum_bytes(), "the experts' sums");
  std::byte* const gated = memory.gated.reserve(gpu.gpu(), count * gated_bytes, "the experts' intermediate rows");

  gpu.queue(task::GatherTokens{rows, count, tokens, token_bytes()});
  gpu.queue(task::Swiglu{multiply(gpu, batches, rows, tokens, token_bytes(), gate_up_, sums), intermediate_, dtype_,
                         gated, gated_bytes});
  gpu.queue(task::ReturnRows{multiply(gpu, batches, rows, gated, gated_bytes, down_, sums), dtype_});
}

}  // namespace symfuse::detail
