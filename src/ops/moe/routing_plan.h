#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ops/moe/placement.h"
#include "runtime/collective.h"
#include "symfuse/tensor.h"

namespace symfuse::detail {

/// How many of this PE's slots each expert still serves.
class Quota {
 public:
  /// Collective if `capacity` is positive; otherwise there is no limit.
  void agree(Collective& call, const ConstTensorView& ids, const ExpertMap& experts, int64_t capacity);

  /// Whether `expert` serves one more. Ask in the order of tokens and slots.
  bool take(int64_t expert) {
    if (left_.empty() || left_[expert]-- > 0) return true;
    ++refused_;
    return false;
  }

  int64_t refused() const { return refused_; }

 private:
  std::vector<int64_t> left_;
  std::vector<int64_t> wanted_;  ///< [rank][expert]
  std::vector<int64_t> room_;    ///< By rank.
  int64_t refused_ = 0;
};

/// One row to compute: a token of a message, for one of the receiver's experts.
struct Route {
  std::int32_t token;
  std::int32_t local_expert;
};

/// Where some of this PE's tokens go. A token goes to a PE once, however many of its experts want it, and meets an
/// expert once, however many slots name it. The results come back as rows, ordered by the PE that computed them,
/// its expert and the token: so what an expert returns to one PE is one run.
class RoutingPlan {
 public:
  static constexpr std::int32_t kNoRow = -1;

  /// A token's place in the message to `rank`.
  struct Delivery {
    std::int32_t rank;
    std::int32_t position;
  };

  /// With `input_weights`, slots that name one expert differ in their input, so each gets a row and a factor.
  void build(const ConstTensorView& ids, Range tokens, const ExpertMap& experts, Quota& quota,
             const ConstTensorView* input_weights = nullptr);

  /// In the batch. Below, `token` counts from the first of these.
  Range tokens() const { return tokens_; }

  std::span<const Route> routes(int rank) const { return part(routes_, first_row_, rank); }
  /// One for each route, or none.
  std::span<const float> factors(int rank) const {
    return factors_.empty() ? std::span<const float>() : part(factors_, first_row_, rank);
  }
  /// The result of `routes(rank)[i]` is row `first_row(rank) + i`.
  int64_t first_row(int rank) const { return first_row_[rank]; }

  /// How many tokens go to `rank`.
  int64_t tokens_for(int rank) const { return rank_visits_[rank].index + 1; }
  std::span<const Delivery> deliveries(int64_t token) const { return part(deliveries_, first_delivery_, token); }
  /// The result row for each slot, or `kNoRow`.
  std::span<const std::int32_t> rows(int64_t token) const { return std::span(rows_).subspan(token * slots_, slots_); }

 private:
  /// The latest token that used an expert or a rank, and the row or position that it got.
  struct Visit {
    std::int32_t token = -1;
    std::int32_t index = -1;
  };

  template <class T>
  static std::span<const T> part(const std::vector<T>& all, const std::vector<std::int32_t>& firsts, int64_t index) {
    return std::span(all).subspan(firsts[index], firsts[index + 1] - firsts[index]);
  }

  void count_rows(const ConstTensorView& ids, const ExpertMap& experts, Quota& quota);
  void assign_rows(const ExpertMap& experts);
  void assign_factors(const ConstTensorView& input_weights);
  /// Whether a slot of `token` needs a new row of the expert that has had this latest `visit`.
  bool needs_row(Visit& visit, std::int32_t token) const {
    return std::exchange(visit.token, token) != token || !factors_.empty();
  }

  Range tokens_;
  int64_t slots_ = 0;
  std::vector<std::int32_t> rows_;
  std::vector<Route> routes_;
  std::vector<float> factors_;
  std::vector<std::int32_t> first_row_;
  std::vector<std::int32_t> next_row_;  ///< By expert.
  std::vector<Delivery> deliveries_;
  std::vector<std::int32_t> first_delivery_;
  std::vector<Visit> expert_visits_;
  std::vector<Visit> rank_visits_;
};

}  // namespace symfuse::detail
