#pragma once

#include "ops/moe/gpu/batches.h"
#include "ops/moe/gpu/weights.h"
#include "runtime/gpu/team_gpu.h"

namespace symfuse::detail {

/// One PE's experts on its GPU. It knows nothing of other PEs.
class GpuExperts {
 public:
  GpuExperts() = default;
  /// Makes room for `experts`, whose weights will be of `type`: the layer's, or int8.
  GpuExperts(Gpu& gpu, const MoeConfig& config, DType type, int64_t experts);

  /// As in `MoeBackend`.
  void pack(Gpu& gpu, int64_t first, const Projections& projections);

  int64_t weight_bytes() const { return gate_up_.bytes() + down_.bytes(); }

  /// A token as it travels is a row of the first GEMM: padded, and if it is int8, followed by its scale.
  int64_t token_bytes() const { return row_bytes(hidden_); }
  int64_t result_bytes() const { return round_up(task::padded(hidden_) * size_of(dtype_), kCacheLine); }

  /// From a row of x to a token at `place`.
  task::RowMove move(const std::byte* row, std::byte* place) const;
  void encode(GpuCall& gpu, std::span<const task::RowMove> moves) const;

  void plan(const GpuCall& gpu, ExpertBatches& batches, std::span<const int64_t> rows_per_expert) const;

  /// Computes `rows`, which are laid out as `batches` says, in waves that bound the intermediates.
  void run(GpuCall& gpu, const ExpertBatches& batches, std::span<const task::ExpertRow> rows) const;

 private:
  /// Whether a row of a product has its scale behind it.
  bool has_scale() const { return type_ == DType::kInt8; }
  int64_t expert_bytes() const { return 3 * hidden_ * intermediate_ * size_of(type_); }
  int64_t row_bytes(int64_t width) const;
  int64_t sum_bytes() const;
  int64_t wave_rows(const GpuCall& gpu) const;

  /// `rows` is the table's part for these batches, on the GPU.
  void run_wave(GpuCall& gpu, std::span<const ExpertBatch> batches, const task::ExpertRow* rows) const;

  DType dtype_ = DType::kFloat32;
  DType type_ = DType::kFloat32;  ///< Of the weights, and so of the rows that they multiply.
  int64_t hidden_ = 0;
  int64_t intermediate_ = 0;
  GpuWeights gate_up_;
  GpuWeights down_;
};

}  // namespace symfuse::detail
