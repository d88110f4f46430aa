#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/pages.h"
#include "base/thread_pool.h"
#include "kernels/cpu/gemm.h"
#include "ops/moe/check.h"
#include "runtime/job.h"
#include "symfuse/moe.h"

namespace symfuse::detail {

/// Rows that meet one expert's weights together: at most `kBlockRows`.
struct Block {
  int64_t expert;  ///< Among this PE's.
  Range rows;
};

/// Blocks whose intermediate rows fit the caches together. Their rows number from 0 without gaps.
struct Wave {
  std::span<const Block> blocks;
  std::span<const std::byte* const> tokens;
  std::span<std::byte* const> results;
};

/// The rows between the two products. All layers of a team share them.
struct Intermediates {
  Pages memory;
  std::vector<const std::byte*> rows;
};

/// One PE's experts, packed. It knows nothing of other PEs.
class Experts {
 public:
  Experts() = default;
  Experts(Job& job, const MoeConfig& config, const MoeWeights& weights, Arithmetic arithmetic);

  int64_t weight_bytes() const { return gate_up_.bytes() + down_.bytes(); }

  /// A token as it travels: as given, or in int8 followed by its scale.
  int64_t token_bytes() const { return int8_ ? scale_offset(hidden_) + 4 : result_bytes(); }
  int64_t result_bytes() const { return hidden_ * size_of(dtype_); }

  /// The `token_bytes` for a row of x: the row itself, or `scratch`.
  const std::byte* encode(const std::byte* row, std::byte* scratch) const;

  /// The most rows in a wave.
  int64_t wave_rows() const;

  /// Computes a wave. Each piece of a result is written as soon as it is finished. Tasks call `poll`, which may throw.
  void run(const Wave& wave, Intermediates& intermediates, FunctionRef<void()> poll) const;

 private:
  using Finish = FunctionRef<void(const PackedPanels& weights, int64_t row, Range columns, std::byte* sums)>;

  static int64_t scale_offset(int64_t width) { return round_up(width, 4); }
  static float scale_of(const std::byte* row, int64_t width);
  static void quantize(const FloatKernels& kernels, std::byte* out, const std::byte* row, int64_t width);

  int64_t intermediate_bytes() const;

  /// The grouped GEMM: every block's `rows` times its expert's matrix, with `finish` on each row of each tile.
  void multiply(const Wave& wave, std::span<const std::byte* const> rows, const PackedWeights& weights,
                FunctionRef<void()> poll, Finish finish) const;

  const KernelTable* table_ = nullptr;
  ThreadPool* pool_ = nullptr;
  Trace* trace_ = nullptr;
  DType dtype_ = DType::kFloat32;
  bool int8_ = false;
  int64_t hidden_ = 0;
  int64_t intermediate_ = 0;
  PackedWeights gate_up_;
  PackedWeights down_;
};

}  // namespace symfuse::detail
