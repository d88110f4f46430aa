#include "ops/matmul/gpu/product.h"

#include <algorithm>
#include <limits>

#include "base/errors.h"
#include "ops/gpu_formats.h"

namespace symfuse::detail {
namespace {

/// The least aligned length that holds `length`, and is not 0.
int64_t padded(int64_t length, DType type) {
  return round_up(std::max<int64_t>(length, 1), task::kAlignment / size_of(type));
}

task::Input transposed(const task::Input& matrix) {
  return {matrix.data, matrix.type, matrix.column_stride, matrix.row_stride};
}

/// Whether a matrix of this many columns has contiguous rows that all start and end on a multiple of 16 bytes.
bool has_aligned_rows(const task::Input& matrix, int64_t columns) {
  const auto is_whole = [&](int64_t length) { return length == padded(length, matrix.type); };
  return reinterpret_cast<std::uintptr_t>(matrix.data) % task::kAlignment == 0 && matrix.column_stride == 1 &&
         is_whole(columns) && is_whole(matrix.row_stride) && matrix.row_stride >= columns &&
         matrix.row_stride <= std::numeric_limits<std::int32_t>::max();
}

/// Whether cuBLASLt takes a [lines, depth] operand as it is. int8 must be contiguous along the depth.
bool suits(const task::Input& matrix, int64_t lines, int64_t depth) {
  return has_aligned_rows(matrix, depth) || (matrix.type != DType::kInt8 && depth == padded(depth, matrix.type) &&
                                             has_aligned_rows(transposed(matrix), lines));
}

/// Copies B, padded both ways, into `packed`'s memory, with room behind it for the scales. Returns that place.
std::byte* copy_padded(GpuOperand& packed, Gpu& gpu, const task::Input& b, Stream stream) {
  const int64_t depth = padded(packed.depth, b.type);
  const int64_t columns = padded(packed.columns, b.type);
  const int64_t bytes = depth * columns * size_of(b.type);
  std::byte* const memory = packed.memory.reserve(gpu, bytes + 4 * columns, "a padded copy of b");
  if (b.type != DType::kInt8 && b.column_stride == 1) {
    gpu.run(task::CopyMatrix{{memory, b.type, columns}, b, packed.depth, packed.columns, depth, columns}, stream);
    packed.matrix = {memory, b.type, columns, 1};
  } else {
    gpu.run(task::CopyMatrix{{memory, b.type, depth}, transposed(b), packed.columns, packed.depth, columns, depth},
            stream);
    packed.matrix = {memory, b.type, 1, depth};
  }
  return memory + bytes;
}

}  // namespace

GpuRows GpuRows::part(Range rows) const {
  return {from(values, rows.first, 0), rows.count, depth, from(scales, 0, rows.first)};
}

std::shared_ptr<PackedOperand> pack_on_gpu(Job& job, const Weight& weight, const PackOptions& options) {
  const Device device = weight.data.device();
  check_gpu_weight("weight", weight, device);
  require(options.quantize == Quantization::kNone, "quantize is {}, which a PackedMatrix on a GPU does not support",
          quantizer(options.quantize).info.name);
  auto packed = std::make_shared<GpuOperand>();
  const bool scaled = packed->describe(weight, Quantization::kNone).kind.scaled;
  check_device("weight.scales", weight.scales, device);
  Gpu& gpu = JobGpu::bind(job, device).gpu();
  gpu.wait_for_all();
  const task::Output own_scales{copy_padded(*packed, gpu, matrix_of(weight.data.transposed()), {})};
  if (scaled) {
    gpu.run(task::CopyMatrix{own_scales, matrix_of(weight.scales), 1, packed->columns}, {});
    packed->scales = readable(own_scales);
    check_gpu_scales(gpu, "weight", own_scales.data, packed->columns);
  }
  gpu.wait(Stream());
  return packed;
}

GpuProduct::GpuProduct(Collective& call, const Operands& operands)
    : call_(call), operands_(operands), buffers_(call.state<Buffers>()) {}

const PackedOperand& GpuProduct::prepare(Signature& signature) {
  b_ = &static_cast<const GpuOperand&>(check_operands(operands_, buffers_.b));  // It is where A is.
  GpuCall::prepare(call_, signature, b_->device, operands_.stream);
  return *b_;
}

void GpuProduct::start(GpuCall& gpu) {
  gpu_ = &gpu;
  if (operands_.b == nullptr) return;
  GpuOperand& b = buffers_.b;
  b.matrix = matrix_of(*operands_.b);
  b.scales = matrix_of(operands_.b_scales);
  if (b.columns != padded(b.columns, b.matrix.type) || !suits(transposed(b.matrix), b.columns, b.depth))
    copy_padded(b, gpu.gpu(), matrix_of(*operands_.b), operands_.stream);
}

int64_t GpuProduct::depth() const { return padded(b_->depth, operands_.a.dtype()); }

GpuRows GpuProduct::own_rows() const {
  return {matrix_of(operands_.a), operands_.a.size(0), b_->depth, matrix_of(operands_.a_scales)};
}

task::Input GpuProduct::aligned(const GpuRows& rows) {
  if (suits(rows.values, rows.count, rows.depth)) return rows.values;
  const int64_t bytes = rows.count * depth() * size_of(operands_.a.dtype());
  const task::Output copy{buffers_.a.reserve(gpu_->gpu(), bytes, "a padded copy of a"), operands_.a.dtype(), depth()};
  gpu_->queue(task::CopyMatrix{copy, rows.values, rows.count, rows.depth, rows.count, depth()});
  return readable(copy);
}

void GpuProduct::multiply(const task::Output& out, const GpuRows& rows, Range columns) {
  if (rows.count == 0 || columns.count == 0) return;
  const DType type = operands_.a.dtype();
  const int64_t width = padded(columns.count, type);
  const bool is_direct = type != DType::kInt8 && (out.type == type || out.type == DType::kFloat32) &&
                         width == columns.count && has_aligned_rows(readable(out), width);
  const int64_t height = round_up(ceil_div(gpu_->scratch_limit(), 4 * std::max(width, depth())), task::kAlignment);
  for (int64_t first = 0; first < rows.count; first += height) {
    const GpuRows part = rows.part(Range{0, rows.count}.part(first, height));
    task::Output sums = from(out, first, 0);
    if (!is_direct) {
      sums = {buffers_.sums.reserve(gpu_->gpu(), 4 * part.count * width, "a product's sums"),
              type == DType::kInt8 ? DType::kInt32 : DType::kFloat32, width};
    }
    gpu_->queue(task::Gemm{sums, aligned(part), from(b_->matrix, 0, columns.first), part.count, width, depth(),
                           gpu_->gemm_workspace()});
    if (is_direct) continue;
    gpu_->queue(task::FinishProduct{.out = from(out, first, 0),
                                    .sums = readable(sums),
                                    .rows = part.count,
                                    .columns = columns.count,
                                    .row_scales = part.scales,
                                    .column_scales = from(b_->scales, 0, columns.first)});
  }
}

}  // namespace symfuse::detail
