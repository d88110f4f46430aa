#pragma once

#include <variant>
#include <vector>

#include "base/pages.h"
#include "kernels/cpu/panels.h"

namespace symfuse::detail {

/// What a stack of matrices is packed for.
struct StackPlan {
  MatrixKind kind;
  int64_t matrices;
  int64_t outputs;
  int64_t inputs;
  bool quantize_activations = false;
};

/// A stack of matrices of one kind, in the layout of one instruction set's kernels.
class PackedWeights {
 public:
  using Panels = std::variant<DensePanels, CodedPanels>;

  /// What `reserve` will take. It may not fit 64 bits.
  static double bytes_for(const KernelTable& table, const StackPlan& plan);

  /// Makes room, in the memory of what it held before if that is large enough. No page is touched yet.
  void reserve(const KernelTable& table, const StackPlan& plan);

  /// Fills matrix `index` with every `step`-th output of `matrix` from `first` on. It is of the plan's kind.
  void pack(ThreadPool& pool, int64_t index, const Matrix& matrix, int64_t first = 0, int64_t step = 1);

  const KernelTable& table() const { return *table_; }
  const StackPlan& plan() const { return plan_; }
  const Panels& panels() const { return panels_; }
  Encoding encoding() const { return encoding_; }
  int64_t bytes() const { return memory_.size(); }

  /// The panels that hold `columns`, which begin at a multiple of `kColumnStep`.
  int64_t panels_in(Range columns) const { return round_up(columns.count, sizes_.column_step) / table_->panel_columns; }

  // Of matrix `index`, from `column` on. What it does not have is null.
  std::byte* panel(int64_t index, int64_t column) const;
  std::uint32_t* start(int64_t index, int64_t column) const { return part<std::uint32_t>(sizes_.start, index, column); }
  float* scales(int64_t index, int64_t column) const { return part<float>(sizes_.scales, index, column); }
  float* bias(int64_t index, int64_t column) const { return part<float>(sizes_.bias, index, column); }
  const std::int32_t* order(int64_t index) const;

 private:
  /// A matrix is its panels, and then these arrays.
  struct Sizes {
    int64_t column_step;
    int64_t columns;
    int64_t panel_bytes;
    Range start;
    Range scales;
    Range bias;
    Range order;
    int64_t matrix_bytes;
  };

  static Panels panels_for(const KernelTable& table, const StackPlan& plan);
  static Sizes sizes_for(const KernelTable& table, const StackPlan& plan);

  template <class T>
  T* part(Range bytes, int64_t index, int64_t first) const {
    if (bytes.count == 0) return nullptr;
    return reinterpret_cast<T*>(memory_.data() + index * sizes_.matrix_bytes + bytes.first) + first;
  }

  const KernelTable* table_ = nullptr;
  StackPlan plan_{};
  Panels panels_;
  Encoding encoding_ = Encoding::kFloats;
  Sizes sizes_{};
  std::vector<bool> is_reordered_;
  Pages memory_;
};

}  // namespace symfuse::detail
