#pragma once

#include <vector>

#include "job/plan.h"
#include "job/weights.h"

namespace symfuse::llama {

/// Carries out the steps that multiply by packed weights. Their addresses are this PE's own.
class Products {
 public:
  Products(Team world, Weights& weights) : world_(std::move(world)), weights_(weights) {}

  /// `tokens` are the plan's.
  void run(const Multiply& step, int64_t tokens);
  void run(const Forward& step, int64_t tokens);
  void run(const MultiplyHeads& step);
  void run(const MultiplyRouted& step);

 private:
  RowRange own_rows(const Array& array, Holder holder, int64_t tokens) const;
  /// They are a copy unless they lie at even steps.
  ConstTensorView rows_of(const Array& array, RowRange rows);
  ConstTensorView copy_rows(const Array& array, int64_t count, const std::function<int64_t(int64_t)>& row_at);

  const Team world_;
  Weights& weights_;

  // Kept from call to call.
  std::vector<LinearOutput> outputs_;
  std::vector<std::byte> rows_;
  std::vector<std::int32_t> ids_;
  std::vector<float> routing_weights_;
  std::vector<float> results_;
  std::vector<int64_t> offsets_;
};

}  // namespace symfuse::llama
