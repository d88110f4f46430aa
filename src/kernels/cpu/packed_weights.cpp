#include "kernels/cpu/packed_weights.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include "base/errors.h"
#include "base/tensors.h"
#include "kernels/cpu/isa.h"

namespace symfuse::detail {
namespace {

constexpr int64_t kMaxPanelColumns = 64;
constexpr int64_t kNoColumn = -1;

/// A panel's columns in the caller's memory. Null marks padding.
struct Columns {
  std::array<const std::byte*, kMaxPanelColumns> data{};
  int64_t count = 0;
  int64_t stride = 0;  ///< Along the depth, in bytes.
  int64_t depth = 0;
};

bool are_adjacent(const Columns& columns, int64_t element_size) {
  for (int64_t i = 0; i < columns.count; ++i) {
    if (columns.data[i] == nullptr || columns.data[i] != columns.data[0] + i * element_size) return false;
  }
  return true;
}

/// `count` is a multiple of 8, as every panel's width is.
template <int kBytes, int kGroup>
void interleave_step(std::byte* __restrict to, const std::byte* __restrict from, int64_t stride, int64_t count) {
  using Word =
      std::conditional_t<kBytes == 1, std::uint8_t, std::conditional_t<kBytes == 2, std::uint16_t, std::uint32_t>>;
  for (int64_t first = 0; first < count; first += 8) {
    Word rows[kGroup][8];
    Word groups[8][kGroup];
    for (int k = 0; k < kGroup; ++k) std::memcpy(rows[k], from + k * stride + first * kBytes, sizeof rows[k]);
    for (int i = 0; i < 8 * kGroup; ++i) groups[i / kGroup][i % kGroup] = rows[i % kGroup][i / kGroup];
    std::memcpy(to + first * kGroup * kBytes, groups, sizeof groups);
  }
}

/// Writes [depth / kGroup][column][kGroup] over zeroed memory. It takes a cache line's worth of depth at a time, so
/// that whichever way the source is laid out, its lines are used up while they are in the cache.
template <int kBytes, int kGroup>
void interleave(std::byte* panel, const Columns& columns) {
  constexpr int64_t kRun = kCacheLine / kBytes;
  constexpr int64_t kGroupBytes = int64_t{kBytes} * kGroup;
  const int64_t stride = columns.stride;
  const int64_t step_bytes = columns.count * kGroupBytes;
  int64_t first = 0;
  // Neighbouring columns that are neighbours in the source too move a vector at a time.
  for (const int64_t end = are_adjacent(columns, kBytes) ? columns.depth - kGroup : -1; first <= end; first += kGroup) {
    const std::byte* from = columns.data[0] + first * stride;
    __builtin_prefetch(from + 16 * stride);
    interleave_step<kBytes, kGroup>(panel + first / kGroup * step_bytes, from, stride, columns.count);
  }
  for (; first < columns.depth; first += kRun) {
    const int64_t run = std::min(kRun, columns.depth - first);
    for (int64_t column = 0; column < columns.count; ++column) {
      if (columns.data[column] == nullptr) continue;
      const std::byte* from = columns.data[column] + first * stride;
      std::byte* to = panel + first / kGroup * step_bytes + column * kGroupBytes;
      if (run == kRun && stride == kBytes) {
        for (int64_t g = 0; g < kRun / kGroup; ++g)
          std::memcpy(to + g * step_bytes, from + g * kGroupBytes, kGroupBytes);
        continue;
      }
      for (int64_t k = 0; k < run; ++k) {
        std::memcpy(to + k / kGroup * step_bytes + k % kGroup * kBytes, from + k * stride, kBytes);
      }
    }
  }
}

void interleave(std::byte* panel, const Columns& columns, const PackedPanels& layout) {
  if (layout.element_size == 1) return interleave<1, 4>(panel, columns);
  if (layout.element_size == 4) return interleave<4, 1>(panel, columns);
  return layout.kernel->group == 2 ? interleave<2, 2>(panel, columns) : interleave<2, 1>(panel, columns);
}

/// Which of the source's `total` columns lands at `position`.
int64_t source_column(int64_t position, int64_t total, int64_t panel_columns, bool gated) {
  if (!gated) return position < total ? position : kNoColumn;
  const int64_t half = panel_columns / 2;
  const int64_t pair = position / panel_columns * half + position % half;
  if (pair >= total / 2) return kNoColumn;
  return position % panel_columns < half ? pair : total / 2 + pair;
}

/// Quantizes a float column into `out`, and returns its scale. `buffer` has room for the column.
float quantize_column(std::int8_t* out, const std::byte* column, const Columns& columns, const KernelTable& table,
                      DType type, std::byte* buffer) {
  const int64_t size = size_of(type);
  if (columns.stride != size) {
    for (int64_t k = 0; k < columns.depth; ++k) {
      const std::byte* from = column + k * columns.stride;
      size == 4 ? std::memcpy(buffer + 4 * k, from, 4) : std::memcpy(buffer + 2 * k, from, 2);
    }
    column = buffer;
  }
  return kernels_for(table, type).quantize(out, column, columns.depth);
}

/// Quantizes each column in turn into its place in the panel.
void quantize_panel(std::byte* panel, float* scales, const Columns& columns, const KernelTable& table, DType type,
                    std::byte* scratch) {
  static_assert(5 * (kMaxInt8Depth + 1) <= ThreadPool::kScratchBytes);
  auto* quantized = reinterpret_cast<std::int8_t*>(scratch);
  for (int64_t column = 0; column < columns.count; ++column) {
    if (columns.data[column] == nullptr) continue;
    scales[column] =
        quantize_column(quantized, columns.data[column], columns, table, type, scratch + kMaxInt8Depth + 1);
    std::fill(quantized + columns.depth, quantized + round_up(columns.depth, 4), 0);
    for (int64_t k = 0; k < columns.depth; k += 4)
      std::memcpy(panel + k * columns.count + 4 * column, quantized + k, 4);
  }
}

/// Sets each sum's start to cancel the offset that the kernel adds to A.
void cancel_offset(std::uint32_t* start, const std::byte* panel, const PackedPanels& layout) {
  std::array<std::int32_t, 4 * kMaxPanelColumns> sums{};
  const int64_t step_bytes = 4 * layout.panel_columns;
  for (int64_t step = 0; step < layout.panel_bytes; step += step_bytes) {
    for (int64_t i = 0; i < step_bytes; ++i) sums[i] += static_cast<std::int8_t>(panel[step + i]);
  }
  for (int64_t i = 0; i < step_bytes; ++i)
    start[i / 4] -= static_cast<std::uint32_t>(sums[i]) * layout.kernel->a_offset;
}

}  // namespace

void PackedWeights::pack(const KernelTable& table, ThreadPool& pool, const ConstTensorView& source,
                         const ConstTensorView& scales, PackMode options) {
  const DType type = source.dtype();
  const bool int8 = type == DType::kInt8 || options.quantize;
  const int64_t width = table.panel_columns;
  first_.kernel = int8 ? &table.int8_gemm : &kernels_for(table, type).gemm;
  first_.panel_columns = width;
  first_.element_size = int8 ? 1 : size_of(type);
  first_.depth = source.size(2);
  first_.panel_bytes = round_up(first_.depth, kDepthStep) * width * first_.element_size;
  panels_ = ceil_div(source.size(1), width);

  const int64_t all_panels = source.size(0) * panels_;
  if (static_cast<double>(all_panels) * static_cast<double>(first_.panel_bytes + 8 * width) > 0x1p62) {
    fail(ErrorCode::kOutOfMemory, "out of memory: weights of shape {} overflow 64 bits", to_string(source.shape()));
  }
  memory_.reserve(all_panels * (first_.panel_bytes + 8 * width), "packed weights");
  auto* const starts = reinterpret_cast<std::uint32_t*>(memory_.data() + all_panels * first_.panel_bytes);
  auto* const column_scales = reinterpret_cast<float*>(starts + all_panels * width);
  first_.panels = memory_.data();
  first_.start = reinterpret_cast<const std::byte*>(starts);
  first_.scales = column_scales;

  const auto pack_panel = [&](int64_t index, std::byte* scratch) {
    const int64_t matrix = index / panels_;
    std::byte* const panel = memory_.data() + index * first_.panel_bytes;
    Columns columns{{}, width, source.stride(2) * size_of(type), first_.depth};
    for (int64_t j = 0; j < width; ++j) {
      const int64_t column = source_column(index % panels_ * width + j, source.size(1), width, options.gated);
      if (column == kNoColumn) continue;
      columns.data[j] = row_of(source, matrix) + column * source.stride(1) * size_of(type);
      if (type != DType::kInt8) continue;
      column_scales[index * width + j] = load_float(row_of(scales, matrix), DType::kFloat32, column * scales.stride(1));
    }
    const bool padded =
        first_.depth % kDepthStep != 0 || std::count(&columns.data[0], &columns.data[0] + width, nullptr) > 0;
    if (padded) std::fill_n(panel, first_.panel_bytes, std::byte{0});
    std::fill_n(starts + index * width, width, 0);
    if (int8 && type != DType::kInt8) {
      quantize_panel(panel, column_scales + index * width, columns, table, type, scratch);
    } else {
      interleave(panel, columns, first_);
    }
    if (first_.kernel->a_offset != 0) cancel_offset(starts + index * width, panel, first_);
  };
  pool.parallel_ranges(all_panels, 1, [&](Range range, std::byte* scratch) {
    for (int64_t index = range.first; index < range.end(); ++index) pack_panel(index, scratch);
  });
}

PackedPanels PackedWeights::matrix(int64_t index) const {
  PackedPanels matrix = first_;
  matrix.panels += index * panels_ * matrix.panel_bytes;
  matrix.start += index * columns() * 4;
  matrix.scales += index * columns();
  return matrix;
}

}  // namespace symfuse::detail
