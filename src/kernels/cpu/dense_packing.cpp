// Packs floats and int8, as `GemmKernel` describes.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/cpu/panels.h"

namespace symfuse::detail {
namespace {

/// A panel's columns in the caller's memory. Null marks padding.
struct Columns {
  std::array<const std::byte*, kColumnStep> data{};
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

using EightBytes [[gnu::vector_size(8)]] = std::uint8_t;
using EightHalves [[gnu::vector_size(16)]] = std::uint16_t;

/// The 16-bit words of `even` and `odd`, in turn.
void store_alternately(std::byte* to, EightHalves even, EightHalves odd) {
  const EightHalves low = __builtin_shufflevector(even, odd, 0, 8, 1, 9, 2, 10, 3, 11);
  const EightHalves high = __builtin_shufflevector(even, odd, 4, 12, 5, 13, 6, 14, 7, 15);
  std::memcpy(to, &low, sizeof low);
  std::memcpy(to + sizeof low, &high, sizeof high);
}

/// Eight columns of 16-bit elements, or of the bytes of two rows in pairs.
template <int kBytes>
EightHalves load_halves(const std::byte* from, int64_t stride) {
  EightHalves halves;
  if constexpr (kBytes == 2) {
    std::memcpy(&halves, from, sizeof halves);
  } else {
    EightBytes first;
    EightBytes second;
    std::memcpy(&first, from, sizeof first);
    std::memcpy(&second, from + stride, sizeof second);
    halves = std::bit_cast<EightHalves>(
        __builtin_shufflevector(first, second, 0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15));
  }
  return halves;
}

/// `count` is a multiple of 8, as every panel's width is.
template <int kBytes, int kGroup>
void interleave_step(std::byte* __restrict to, const std::byte* __restrict from, int64_t stride, int64_t count) {
  for (int64_t first = 0; first < count; first += 8, from += int64_t{8} * kBytes, to += int64_t{8} * kBytes * kGroup) {
    if constexpr (kGroup == 1) {
      std::memcpy(to, from, std::size_t{8} * kBytes);
    } else {
      store_alternately(to, load_halves<kBytes>(from, stride), load_halves<kBytes>(from + kGroup / 2 * stride, stride));
    }
  }
}

/// Writes [depth / kGroup][column][kGroup] over zeroed memory. It takes a cache line's worth of depth at a time, so
/// that whichever way the source is laid out, its lines are used up while they are in the cache.
template <int kBytes, int kGroup>
void interleave(std::byte* panel, const Columns& columns) {
  constexpr int64_t kRun = kCacheLine / kBytes;
  constexpr int64_t kRowsAhead = 16;
  constexpr int64_t kGroupBytes = int64_t{kBytes} * kGroup;
  const int64_t stride = columns.stride;
  const int64_t step_bytes = columns.count * kGroupBytes;
  int64_t first = 0;
  // Neighbouring columns that are neighbours in the source too move a vector at a time.
  for (const int64_t end = are_adjacent(columns, kBytes) ? columns.depth - kGroup : -1; first <= end; first += kGroup) {
    const std::byte* from = columns.data[0] + first * stride;
    for (int k = 0; k < kGroup; ++k)  // Rows lie too far apart for the hardware to fetch ahead.
      prefetch(as_number(from) + (kRowsAhead + k) * stride, columns.count * kBytes + kCacheLine - 1);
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

void interleave(std::byte* panel, const Columns& columns, int64_t element_size, int group) {
  if (element_size == 1) return interleave<1, 4>(panel, columns);
  if (element_size == 4) return interleave<4, 1>(panel, columns);
  return group == 2 ? interleave<2, 2>(panel, columns) : interleave<2, 1>(panel, columns);
}

/// One column of [depth / group][column][group], whose groups have `kBytes`. It writes only `bytes`.
template <int64_t kBytes>
void gather_column(std::byte* row, int64_t bytes, const std::byte* column, int64_t columns) {
  for (int64_t done = 0; done + kBytes <= bytes; done += kBytes)
    std::memcpy(row + done, column + done * columns, kBytes);
  const int64_t whole = bytes / kBytes * kBytes;
  std::memcpy(row + whole, column + whole * columns, bytes - whole);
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

/// Quantizes each column in turn into its place in the panel, and multiplies its scale by the new one.
void quantize_panel(std::byte* panel, float* scales, const Columns& columns, const KernelTable& table, DType type,
                    std::byte* scratch) {
  static_assert(5 * (kMaxInt8Depth + 1) <= ThreadPool::kScratchBytes);
  auto* quantized = reinterpret_cast<std::int8_t*>(scratch);
  for (int64_t column = 0; column < columns.count; ++column) {
    if (columns.data[column] == nullptr) continue;
    scales[column] *=
        quantize_column(quantized, columns.data[column], columns, table, type, scratch + kMaxInt8Depth + 1);
    std::fill(quantized + columns.depth, quantized + round_up(columns.depth, 4), 0);
    for (int64_t k = 0; k < columns.depth; k += 4)
      std::memcpy(panel + k * columns.count + 4 * column, quantized + k, 4);
  }
}

/// Sets each sum's start to cancel the offset that the kernel adds to A.
void cancel_offset(std::uint32_t* start, std::span<const std::byte> panel, int64_t columns, int a_offset) {
  std::array<std::int32_t, 4 * kColumnStep> sums{};
  const int64_t step_bytes = 4 * columns;
  for (int64_t step = 0; step < std::ssize(panel); step += step_bytes) {
    for (int64_t i = 0; i < step_bytes; ++i) sums[i] += static_cast<std::int8_t>(panel[step + i]);
  }
  for (int64_t i = 0; i < step_bytes; ++i) start[i / 4] -= static_cast<std::uint32_t>(sums[i]) * a_offset;
}

/// Only infinity and NaN have all bits of the exponent set. The loop has no early exit, so that it is vectorized.
template <class Bits>
bool lack_exponent(std::span<const std::byte> bytes, Bits all_set) {
  Bits found = 0;
  for (std::size_t i = 0; i < bytes.size() / sizeof(Bits); ++i) {
    Bits value;
    std::memcpy(&value, bytes.data() + i * sizeof value, sizeof value);
    found |= static_cast<Bits>(value & all_set) == all_set ? 1 : 0;
  }
  return found == 0;
}

}  // namespace

bool are_finite(std::span<const std::byte> bytes, DType type) {
  if (type == DType::kFloat32) return lack_exponent<std::uint32_t>(bytes, 0x7f800000);
  return lack_exponent<std::uint16_t>(bytes, type == DType::kFloat16 ? 0x7c00 : 0x7f80);
}

DensePanels::DensePanels(const KernelTable& table, Dense layout, int64_t depth, const Caches& caches)
    : table_(&table), type_(layout.type), depth_(depth) {
  // Every pass loads and stores the sums once more, so passes are as long as keeps the packed rows in about half of L2.
  // In a cache under 1 MiB, shorter passes lose more than they gain.
  pass_elements_ = std::max(caches.l2, kMiB) * (type_ == DType::kInt8 ? 16 : 9) / 64;
  // No kernel has a longer step than the one for rows of the weights' own type.
  panel_bytes_ = round_up(depth, kernel(type_).depth_step) * table.panel_columns * size_of(type_);
}

void DensePanels::pack(const PanelPlace& place, const Matrix& matrix, Outputs outputs, std::byte* scratch) const {
  const GemmKernel& gemm = kernel(type_);
  const int64_t width = table_->panel_columns;
  Columns columns{{}, width, matrix.data.column_stride, depth_};
  for (int64_t column = 0; column < outputs.count; ++column) columns.data[column] = matrix.data.at(outputs[column]);
  if (depth_ % gemm.depth_step != 0 || outputs.count < width) std::fill_n(place.panel, panel_bytes_, std::byte{0});
  std::fill_n(place.start, width, 0);
  if (matrix.data.type == type_) {
    interleave(place.panel, columns, size_of(type_), gemm.group);
  } else {
    quantize_panel(place.panel, place.scales, columns, *table_, matrix.data.type, scratch);
  }
  if (gemm.a_offset != 0) cancel_offset(place.start, {place.panel, place.panel + panel_bytes_}, width, gemm.a_offset);
}

void DensePanels::unpack(const std::byte* panel, Range columns, RowPlaces rows) const {
  const int64_t group_bytes = kernel(type_).group * size_of(type_);
  const auto gather = group_bytes == 4 ? gather_column<4> : gather_column<2>;
  for (int64_t i = 0; i < columns.count; ++i)
    gather(rows[i], depth_ * size_of(type_), panel + (columns.first + i) * group_bytes, table_->panel_columns);
}

bool DensePanels::is_finite(const std::byte* panel) const {
  return type_ == DType::kInt8 || are_finite({panel, panel + panel_bytes_}, type_);
}

}  // namespace symfuse::detail
