#pragma once

#include <array>

#include "kernels/cpu/attention/order.h"

namespace symfuse::detail {

/// What some queries have gathered from a part of their context. Each has a row: the sum of its weighted values, and
/// in a line of its own their `Total`. The values of a query that has seen nothing are unspecified.
class States {
 public:
  /// The floats of a row.
  static constexpr int64_t pitch_for(int64_t value_size) { return round_up(value_size, kLine) + kLine; }

  States() = default;
  /// `stride` counts floats.
  States(void* data, int64_t value_size, int64_t stride)
      : data_(static_cast<float*>(data)), width_(round_up(value_size, kLine)), stride_(stride) {}

  int64_t width() const { return width_; }
  int64_t stride() const { return stride_; }
  float* values(int64_t row) const { return data_ + row * stride_; }
  Total& total(int64_t row) const { return *reinterpret_cast<Total*>(values(row) + width_); }
  States from(int64_t row) const { return {values(row), width_, stride_}; }

  void clear(int64_t rows) const;

  /// Adds a part's total to a row's, and says in `blend` how its values must follow.
  void add_total(int64_t row, Total part, Blend& blend) const;

  /// Adds `later`, which is the next subtree's.
  void merge(const AttentionKernels& kernels, const States& later, int64_t rows) const;

 private:
  static constexpr int64_t kLine = kCacheLine / sizeof(float);

  float* data_ = nullptr;
  int64_t width_ = 0;
  int64_t stride_ = 0;
};

/// Merges the states of subtrees, which arrive in order, as the tree does. A merge overwrites the earlier of its two.
class StateTree {
 public:
  /// The most states that wait at once: one for each level, and the newest.
  static constexpr int kMostPending = 9;

  StateTree(const AttentionKernels& kernels, int64_t rows) : kernels_(kernels), rows_(rows) {}

  int pending() const { return pending_; }
  int64_t newest_stripe() const { return subtrees_[pending_ - 1].stripe; }
  const States& newest() const { return subtrees_[pending_ - 1].states; }

  /// Does the merges that come before any with `stripe`.
  void advance_to(int64_t stripe);

  /// Takes in the subtree that begins at `stripe`.
  void add(int64_t stripe, const States& states) {
    advance_to(stripe);
    subtrees_[pending_++] = {stripe, states};
  }

  /// Does the remaining merges, which leave the result in the first states that were added.
  const States& finish() {
    advance_to(kStripes);
    return newest();
  }

 private:
  struct Subtree {
    int64_t stripe;
    States states;
  };

  const AttentionKernels& kernels_;
  const int64_t rows_;
  std::array<Subtree, kMostPending> subtrees_;
  int pending_ = 0;
};

}  // namespace symfuse::detail
