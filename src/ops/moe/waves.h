#pragma once

#include <vector>

#include "ops/moe/exchange.h"
#include "ops/moe/experts.h"

namespace symfuse::detail {

/// The rows that a PE computes in a round, sorted by expert, and cut into *waves* whose intermediates fit the cache.
/// The PEs of a group are asked for the same rows in the same order, so they cut the same waves.
class Waves {
 public:
  struct Wave {
    std::span<const ExpertBlock> blocks;  ///< Their rows count from the wave's first.
    Rows tokens;
    std::span<const Exchange::Origin> origins;
  };

  /// Starts a round of at most `most_rows`.
  void clear(int64_t most_rows);
  void add(const Exchange::Request& request) { requests_.push_back(request); }
  int64_t rows() const { return std::ssize(requests_); }

  /// A counting sort of pointers: the tokens stay where they arrived.
  void sort(int64_t experts, const RowEncoder& encoder);
  int64_t rows_of(int64_t expert) const { return first_row_[expert + 1] - first_row_[expert]; }

  /// Into waves of about `wanted_rows`, and never more than `most_rows`.
  void cut(int64_t wanted_rows, int64_t most_rows);
  int64_t size() const { return std::ssize(starts_) - 1; }
  Wave operator[](int64_t index) const;

 private:
  struct Start {
    int64_t block;
    int64_t row;
  };

  std::vector<Exchange::Request> requests_;
  std::vector<int64_t> first_row_;  ///< By expert.
  std::vector<int64_t> next_row_;

  // By row.
  DType type_ = DType::kFloat32;
  std::vector<const std::byte*> tokens_;
  std::vector<float> scales_;
  std::vector<float> factors_;
  std::vector<Exchange::Origin> origins_;

  std::vector<ExpertBlock> blocks_;
  std::vector<Start> starts_;  ///< Of each wave, and their end.
};

}  // namespace symfuse::detail
