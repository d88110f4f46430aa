#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "base/pages.h"
#include "kernels/cpu/coded_packer.h"

namespace symfuse::detail {

/// What a stack of matrices is packed for.
struct StackPlan {
  MatrixKind kind;
  int64_t matrices;
  int64_t outputs;
  int64_t inputs;
  bool quantize_activations = false;
};

/// A stack of matrices of one kind, in the layout of one instruction set's kernels. Each NUMA node of the pool holds a
/// *part*: the same columns of every matrix, as many as its share of the threads. So any one matrix keeps all nodes
/// busy with their own memory. Copies share it.
class PackedWeights {
 public:
  using Panels = std::variant<DensePanels, CodedPanels>;

  /// What `reserve` will take. It may not fit 64 bits.
  static double bytes_for(const KernelTable& table, const StackPlan& plan);

  /// Makes room, in the memory of what it held before if that is large enough. No page is touched yet.
  void reserve(const KernelTable& table, const ThreadPool& pool, const StackPlan& plan);

  /// Fills matrix `index` with `matrix`. It is of the plan's kind.
  void pack(ThreadPool& pool, int64_t index, const Matrix& matrix) {
    pack(pool, index, {&matrix, 1}, {0, 1, plan_.outputs});
  }
  /// Fills the matrices from `index` on with what `stack` reads.
  void pack(ThreadPool& pool, int64_t index, const Stack& stack);

  /// Checks `out`, and fills its rows with the GGUF blocks of matrix `index`, from output `first` on. The matrix
  /// begins at output `own_first` of a larger one, if it is a slice.
  void unpack(ThreadPool& pool, const TensorView& out, int64_t index, int64_t first, int64_t own_first = 0) const;

  /// Gives this copy of a stack without a bias one, [matrices, outputs].
  void add_bias(std::string_view name, const Grid& bias);
  /// And a factor for each matrix's products.
  void add_factors(std::span<const float> factors) { factors_.assign(factors.begin(), factors.end()); }
  float factor(int64_t index) const { return factors_.empty() ? 1 : factors_[index]; }

  const KernelTable& table() const { return *table_; }
  const StackPlan& plan() const { return plan_; }
  const Panels& panels() const { return panels_; }
  Encoding encoding() const { return encoding_; }
  /// What rows may be given as, in the place of floats. Blocks would have to follow each matrix's order of inputs.
  Encoding early_encoding() const {
    return encoding_ == Encoding::kInt8Blocks && plan_.kind.ordered ? Encoding::kFloats : encoding_;
  }
  int64_t bytes() const { return memory_ ? memory_->size() : 0; }
  std::span<const Range> parts() const { return parts_; }

  /// The panels that hold `columns`, which begin at a multiple of `kColumnStep`.
  int64_t panels_in(Range columns) const { return round_up(columns.count, sizes_.column_step) / table_->panel_columns; }
  int64_t bytes_in(Range columns) const { return panels_in(columns) * sizes_.panel_bytes; }

  // Of matrix `index`, from `column` on. What it does not have is null.
  std::byte* panel(int64_t index, int64_t column) const;
  std::uint32_t* start(int64_t index, int64_t column) const {
    return array<std::uint32_t>(sizes_.start, index, column);
  }
  float* scales(int64_t index, int64_t column) const { return array<float>(sizes_.scales, index, column); }
  float* bias(int64_t index, int64_t column) const {
    return later_bias_ ? later_bias_.get() + index * sizes_.columns + column : array<float>(sizes_.bias, index, column);
  }
  std::span<const std::int32_t> order(int64_t index) const;

  // A block's rows of A, in the form that these weights take.

  /// Whole cache lines.
  int64_t packed_bytes(int64_t rows, DType type) const;
  PackedRows packed_rows(std::byte* memory, int64_t rows, DType type) const;
  /// Dense int8 weights also take a row of floats, which is quantized here. `scratch` is a thread pool's.
  void pack_row(const PackedRows& to, int64_t index, Row row, std::span<const std::int32_t> order,
                std::byte* scratch) const;

 private:
  /// The panels lie as [part][matrix][panel]. Behind them, each matrix has these arrays.
  struct Sizes {
    int64_t column_step;
    int64_t columns;
    int64_t panel_bytes;
    Range start;
    Range scales;
    Range bias;
    Range order;
    int64_t panels_bytes;  ///< Of one matrix.
    int64_t arrays_bytes;
  };

  static Panels panels_for(const KernelTable& table, const StackPlan& plan, const Caches& caches);
  static Sizes sizes_for(const KernelTable& table, const StackPlan& plan);

  /// Fills the matrices from `index` on, all in one loop, with these `outputs` of each.
  void pack(ThreadPool& pool, int64_t index, std::span<const Matrix> matrices, Outputs outputs);
  void pack_panel(int64_t index, int64_t column, const Matrix& matrix, Outputs outputs, std::byte* scratch) const;

  template <class T>
  T* array(Range bytes, int64_t index, int64_t first) const {
    if (bytes.count == 0) return nullptr;
    return reinterpret_cast<T*>(memory_->data() + plan_.matrices * sizes_.panels_bytes + index * sizes_.arrays_bytes +
                                bytes.first) +
           first;
  }

  const KernelTable* table_ = nullptr;
  StackPlan plan_{};
  bool are_all_gguf_ = true;
  const Format* gguf_format_ = nullptr;  ///< If the matrices came in its blocks.
  Panels panels_;
  std::shared_ptr<const CodedPacker> packer_;  ///< For coded panels, and the form that the last matrix came in.
  Encoding encoding_ = Encoding::kFloats;
  Sizes sizes_{};
  std::vector<Range> parts_;
  std::vector<bool> is_reordered_;
  std::shared_ptr<Pages> memory_;
  std::shared_ptr<float[]> later_bias_;
  std::vector<float> factors_;
};

}  // namespace symfuse::detail
