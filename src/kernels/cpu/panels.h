#pragma once

// The two ways in which a matrix is packed and multiplied. Both cut its outputs into panels of
// `KernelTable::panel_columns` columns, and multiply through the same members.

#include <span>

#include "base/thread_pool.h"
#include "kernels/cpu/encoding.h"
#include "kernels/formats/format.h"

namespace symfuse::detail {

/// The largest block of a product that one task computes. The rows divide into tiles of 4, 5 or 6.
inline constexpr int64_t kBlockRows = 180;
inline constexpr int64_t kBlockColumns = 1024;

/// What is left of a thread's scratch memory after the sums.
inline constexpr int64_t kGemmRoom = 2 * kMiB - kBlockRows * (4 * kBlockColumns + kCacheLine);

/// How much of L1 the expanded codes may take.
inline constexpr int64_t kMostExpandedBytes = 32 * kKiB;

/// Prefetches may point anywhere, so they work on numbers.
inline std::uintptr_t as_number(const std::byte* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

inline void prefetch(std::uintptr_t address, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; byte += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(address + byte), 0, 2);
}

/// Whether floats of this type, which lie in `bytes`, are all finite.
bool are_finite(std::span<const std::byte> bytes, DType type);

/// A block's rows of A, in the form in which one kind of panels takes them.
struct PackedRows {
  std::byte* data;
  int64_t count;
  DType type;     ///< What they were packed from, which chooses the kernel.
  float* scales;  ///< For `Encoding::kInt8Row`.
};

/// Some panels of one matrix, and the place for their sums.
struct PanelRun {
  const std::byte* first;
  const std::byte* start;  ///< Dense: what each column's sum starts from.
  std::byte* sums;
};

/// One task's product. The depth is not 0, and the runs are as long as each other, and of one kind.
struct Task {
  PackedRows rows;
  std::span<const PanelRun> runs;
  int64_t panels;
  int64_t sums_stride;
  std::byte* room;  ///< `kGemmRoom` bytes.

  /// What to prefetch at the end of a pass over `run`: the same pass of the next run, or else the next of the first.
  /// Passes are given by their offsets in a panel. After the last, another task most likely takes the next columns.
  std::uintptr_t after(const PanelRun& run, int64_t pass, int64_t next_pass) const {
    return &run != &runs.back() ? as_number((&run + 1)->first) + pass : as_number(runs.front().first) + next_pass;
  }
};

/// A panel to be filled, and what belongs to its columns.
struct PanelPlace {
  std::byte* panel;
  std::uint32_t* start;
  float* scales;
};

/// Where unpacked rows go.
struct RowPlaces {
  std::byte* first;
  int64_t stride;

  std::byte* operator[](int64_t row) const { return first + row * stride; }
};

/// Cuts rows into the fewest tiles of at most `most`, as evenly as can be, and calls `visit(rows)` for each.
template <class Visit>
void for_each_tile(int64_t rows, int64_t most, Visit visit) {
  const int64_t tiles = ceil_div(rows, most);
  const int64_t height = rows / tiles;
  for (int64_t first = 0, taller = rows % tiles; first < rows; --taller) {
    const Range tile{first, height + (taller > 0 ? 1 : 0)};
    visit(tile);
    first = tile.end();
  }
}

/// The one of those tiles that holds `row`.
constexpr Range tile_of(int64_t rows, int64_t most, int64_t row) {
  const int64_t tiles = ceil_div(rows, most);
  const int64_t height = rows / tiles;
  const int64_t taller = rows % tiles;
  return even_part(rows, tiles, row < taller * (height + 1) ? row / (height + 1) : (row - taller) / height);
}

class DensePanels {
 public:
  static constexpr int64_t kStartBytes = 4;  ///< For each column.

  DensePanels() = default;
  DensePanels(const KernelTable& table, Dense layout, int64_t depth, const Caches& caches);
  bool operator==(const DensePanels&) const = default;

  Encoding encoding() const { return type_ == DType::kInt8 ? Encoding::kInt8Row : Encoding::kFloats; }
  int64_t panel_bytes() const { return panel_bytes_; }
  /// What the outputs are padded to.
  int64_t column_step() const { return table_->panel_columns; }

  /// It overwrites whatever was there. `scratch` is a thread pool's.
  void pack(const PanelPlace& place, const Matrix& matrix, Outputs outputs, std::byte* scratch) const;

  /// The reverse, for some of a panel's `columns`.
  void unpack(const std::byte* panel, Range columns, RowPlaces rows) const;

  /// Whether a packed panel's values are finite. Where products would come close to overflowing, it may say no.
  bool is_finite(const std::byte* panel) const;

  /// Packing for A. `order` is as in `Matrix`.
  int64_t packed_bytes(int64_t rows, DType type) const;
  void pack_row(const PackedRows& to, int64_t index, const std::byte* row, std::span<const std::int32_t> order) const;

  void multiply(const Task& task) const;

 private:
  int64_t pass_depth(int64_t rows) const;
  const GemmKernel& kernel(DType rows) const {
    return type_ == DType::kInt8 ? table_->int8_gemm : kernels_for(*table_, rows).gemm[static_cast<int>(type_)];
  }

  const KernelTable* table_ = nullptr;
  DType type_ = DType::kFloat32;
  int64_t depth_ = 0;
  int64_t panel_bytes_ = 0;
  int64_t pass_elements_ = 0;
};

/// coded_table.h has the layout, and a `CodedPacker` fills it.
class CodedPanels {
 public:
  static constexpr int64_t kStartBytes = 0;

  CodedPanels(const KernelTable& table, Coding coding, int64_t depth, bool quantize_activations, const Caches& caches);
  bool operator==(const CodedPanels&) const = default;

  Encoding encoding() const { return encoding_; }
  int64_t panel_bytes() const;
  int64_t column_step() const;

  bool is_finite(const std::byte* panel) const;

  int64_t packed_bytes(int64_t rows, DType type) const;
  void pack_row(const PackedRows& to, int64_t index, const std::byte* row, std::span<const std::int32_t> order) const;

  void multiply(const Task& task) const;

 private:
  class Product;
  friend class CodedPacker;

  const CodedKernel& kernel(DType rows) const;
  bool has_marks() const { return kind_of(coding_.codes).storage == CodeKind::Storage::kFloats; }
  FloatMarks marks_of(const std::byte* stage) const {
    return *reinterpret_cast<const FloatMarks*>(stage + offsets_at_);
  }
  bool has_finite_factors(const std::byte* stage) const;
  /// Writes the factors of a stage of one panel as floats: for each block, or half of one, a line of the panel's width.
  void decode_factors(const std::byte* stage, float* scales, float* offsets) const;
  Range inputs_of(int64_t stage) const { return Range{0, depth_}.part(stage * kStageInputs, kStageInputs); }
  int64_t stage_bytes() const { return codes_at_ + kStageBlocks * block_bytes_; }

  const KernelTable* table_;
  Coding coding_;
  Encoding encoding_;
  int64_t depth_;
  int groups_;  ///< In a stage.
  // In a stage, which begins with the scales.
  int64_t offsets_at_;
  int64_t codes_at_;
  int64_t block_bytes_;
  // Every tile reads the expanded codes, so they stay in half of L1. Every panel reads a pass of A, from half of L2.
  int64_t expanded_bytes_;
  int64_t pass_bytes_;
};

}  // namespace symfuse::detail
