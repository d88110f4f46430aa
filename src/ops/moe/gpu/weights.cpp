#include "ops/moe/gpu/weights.h"

#include <vector>

#include "ops/gpu_formats.h"

namespace symfuse::detail {

/// Brings what is on the host to the GPU, a piece at a time. All of packing is on the default stream.
struct GpuWeights::Staging {
  /// Overwrites `buffer` after the work that is queued.
  static const std::byte* upload(Gpu& gpu, GpuBuffer& buffer, const void* data, int64_t bytes) {
    gpu.copy(buffer.reserve(gpu, bytes, "weights on their way from the host"), data, bytes, {});
    gpu.wait(Stream());
    return buffer.data();
  }

  task::Input on_gpu(Gpu& gpu, ConstTensorView matrix) {
    if (!matrix.device().is_cpu()) return matrix_of(matrix);
    const int64_t bytes = matrix.size(0) * matrix.size(1) * size_of(matrix.dtype());
    // A matrix that is stored transposed stays so: the GPU turns it far sooner than the host would.
    const bool turned = matrix.stride(0) == 1 && matrix.stride(1) != 1;
    if (turned) matrix = matrix.transposed();
    host.resize(bytes);
    copy_matrix({host.data(), matrix.dtype(), matrix.shape()}, matrix);
    const ConstTensorView copy(upload(gpu, values, host.data(), bytes), matrix.dtype(), matrix.shape());
    return matrix_of(turned ? copy.transposed() : copy);
  }

  std::vector<std::byte> host;
  std::vector<task::RowMove> moves;
  GpuBuffer values;
  GpuBuffer table;
};

GpuWeights::GpuWeights(Gpu& gpu, DType type, const Dims& shape)
    : type_(type), height_(shape[2]), outputs_(shape[1] * task::padded(height_)), inputs_(task::padded(shape[3])) {
  const int64_t rows = shape[0] * outputs_;
  const int64_t row_bytes = inputs_ * size_of(type_) + (type_ == DType::kInt8 ? 4 : 0);
  gpu.zero(memory_.reserve(gpu, rows * row_bytes, "packed weights"), rows * row_bytes, {});
  if (type_ == DType::kInt8) scales_ = reinterpret_cast<float*>(row(rows));
}

void GpuWeights::pack(Gpu& gpu, int64_t first, std::span<const Stack> parts) {
  Staging staging;
  for (int64_t index = 0; index < parts[0].experts() * std::ssize(parts); ++index) {
    const Stack& part = parts[index % std::ssize(parts)];
    const Matrix matrix = part.matrix(index / std::ssize(parts));
    const auto view_of = [&](const Grid& grid, int64_t columns, const ConstTensorView& whole) {
      const Dims strides{grid.row_stride * part.read().step / size_of(grid.type),
                         grid.column_stride / size_of(grid.type)};
      return ConstTensorView(grid.at(part.read().first), grid.type, {height_, columns}, strides).on(whole.device());
    };
    const int64_t first_row = first * outputs_ + index * task::padded(height_);
    pack_rows(gpu, staging, first_row, view_of(matrix.data, matrix.inputs, part.weight.data));
    if (scales_ == nullptr) continue;
    if (matrix.output_scales.data != nullptr) {
      const task::Input scales = staging.on_gpu(gpu, view_of(matrix.output_scales, 1, part.weight.scales).transposed());
      gpu.run(task::CopyMatrix{{reinterpret_cast<std::byte*>(scales_ + first_row)}, scales, 1, height_}, {});
    }
    check_gpu_scales(gpu, matrix.name, scales_ + first_row, height_);
  }
  gpu.wait(Stream());
}

void GpuWeights::pack_rows(Gpu& gpu, Staging& staging, int64_t first_row, const ConstTensorView& source) const {
  const task::Input from = staging.on_gpu(gpu, source);
  const int64_t rows = source.size(0);
  if (source.dtype() == type_)
    return gpu.run(task::CopyMatrix{{row(first_row), type_, inputs_}, from, rows, source.size(1)}, {});
  staging.moves.clear();
  for (int64_t i = 0; i < rows; ++i)
    staging.moves.push_back(
        {from.data + i * from.row_stride * size_of(from.type), row(first_row + i), scales_ + first_row + i});
  const std::byte* table =
      Staging::upload(gpu, staging.table, staging.moves.data(), rows * int64_t{sizeof(task::RowMove)});
  gpu.run(task::EncodeRows{reinterpret_cast<const task::RowMove*>(table), rows, from.type, from.column_stride,
                           source.size(1), true},
          {});
}

}  // namespace symfuse::detail
