#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <span>
#include <vector>

#include "base/trace.h"
#include "kernels/cpu/block_sums.h"

namespace symfuse::detail {

/// Rows of A: floats, or in the `early_encoding` of the weights.
struct Rows {
  std::span<const std::byte* const> data;
  DType type;
  std::span<const float> scales{};   ///< In `Encoding::kInt8Row`.
  std::span<const float> factors{};  ///< If given, each multiplies its row's product before the bias is added.
};

/// At most `kBlockRows` rows, times some columns of one matrix of each of one or two stacks.
struct Block {
  Range rows;
  std::span<const PackedWeights> stacks;
  int64_t matrix = 0;
  Range columns{0, stacks[0].plan().outputs};  ///< They begin at a multiple of `kColumnStep`.
};

/// Finished fp32 values, from each of a block's stacks. They may be overwritten, up to a multiple of `kColumnStep`.
struct RowPiece {
  int64_t block;
  int64_t row;
  Range columns;
  std::array<float*, BlockSums::kMaxMatrices> values;
};

/// The products of some blocks, whose stacks belong to one job, and have one number of inputs.
struct BlockProducts {
  std::string_view name;  ///< For the trace.
  Rows rows;
  int64_t blocks;
  FunctionRef<Block(int64_t index)> block;
  FunctionRef<void()> poll;  ///< Each task calls it first. It may throw.
  FunctionRef<void(const RowPiece&)> finish;
  Rounding rounding = Rounding::kFp32;
};

/// Runs products on a pool. For as many blocks as fit the cache, the threads first pack the rows, once, and then share
/// out the columns.
class Multiplier {
 public:
  explicit Multiplier(ThreadPool& pool) : pool_(pool) {}

  /// Returns the bytes of weights that it has read. Callers take turns.
  int64_t run(const BlockProducts& products, const Tracer& tracer);

  /// Of A, in all products so far.
  int64_t bytes_packed() const { return bytes_packed_; }

 private:
  /// Rows in the form that a stack takes them. Blocks share them where they can.
  struct Packing {
    const PackedWeights* stack;
    std::span<const std::int32_t> order;
    Range rows;
    int64_t offset;       ///< In `packed_`.
    int64_t rows_before;  ///< In earlier packings.
  };

  struct PlannedBlock {
    int64_t index;
    Block block;
    std::array<int64_t, BlockSums::kMaxMatrices> packings;
  };

  /// The columns of a block that lie on one NUMA node. Work is counted in *steps* of `kColumnStep` columns.
  struct Strip {
    const PlannedBlock* planned;
    Range columns;
    Range steps;  ///< Among those of all strips.
  };

  /// Where the two tasks of a step meet, if each has taken one of its matrices.
  struct alignas(kCacheLine) Meeting {
    std::atomic<int> arrived{0};
  };

  class Batch;

  ThreadPool& pool_;
  std::mutex turn_;
  int64_t bytes_packed_ = 0;

  // The batch under way.
  std::vector<Packing> packings_;
  std::vector<PlannedBlock> blocks_;
  std::vector<Strip> strips_;
  Pages packed_;
  std::vector<Meeting> meetings_;
  Pages halves_;
};

}  // namespace symfuse::detail
