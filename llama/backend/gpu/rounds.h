#pragma once

#include "backend/gpu/routes.h"

namespace symfuse::llama {

/// The PEs' part of a shared block, some experts at a time. A round handles only the tokens that its experts have, so
/// a small share costs little.
class Rounds {
 public:
  /// Forgets the block before.
  void begin(const MoeBlock& block);

  /// Copies the next round's tokens out of the block's input, and returns how many there are.
  int64_t gather(const Leader& leader, Experts experts);
  void multiply(Leader& leader);

  /// Adds the results of all rounds to the block's output.
  void add_to_output(const Leader& leader);

 private:
  void keep_results(const Leader& leader);

  const MoeBlock* block_ = nullptr;
  int64_t hidden_ = 0;

  // The present round, as a `MoeLayer` takes it.
  std::vector<int64_t> tokens_;
  std::vector<std::int32_t> ids_;
  std::vector<float> weights_;
  std::vector<float> rows_;  ///< Its inputs, and then its results.

  // The rounds before it.
  std::vector<char> has_sum_;
  std::vector<float> sums_;
};

}  // namespace symfuse::llama
