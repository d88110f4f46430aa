#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ops/moe/placement.h"
#include "symfuse/moe.h"

namespace symfuse::detail {

/// One row to compute: a token of a message, for one of the receiver's experts.
struct Route {
  std::int32_t token;
  std::int32_t local_expert;
};

/// Where some of a group's tokens go. A token goes to a group once, however many of its experts want it, and meets an
/// expert once, however many slots name it. The results come back as rows, ordered by the group that computed them,
/// its expert and the token: so what an expert returns to one group is one run. The source's own rows come last.
class RoutingPlan {
 public:
  static constexpr std::int32_t kNoRow = -1;

  /// A token's place in the message to `group`.
  struct Delivery {
    std::int32_t group;
    std::int32_t position;
  };

  /// After this, plans of up to that many tokens, with that many slots in all, allocate nothing.
  void reserve(int64_t tokens, int64_t slots);

  /// Where inputs are weighted, slots that name one expert differ in their input, so each gets a row. If `weights` are
  /// given, it also gets a factor.
  void build(const ConstTensorView& ids, Range tokens, const ExpertMap& experts, int source,
             Weighting weighting = Weighting::kOutput, const ConstTensorView& weights = {});

  int source() const { return source_; }

  /// In the batch. Below, `token` counts from the first of these.
  Range tokens() const { return tokens_; }

  std::span<const Route> routes(int group) const { return part(routes_, rows_from_[group]); }
  /// One for each route, or none.
  std::span<const float> factors(int group) const {
    return factors_.empty() ? std::span<const float>() : part(factors_, rows_from_[group]);
  }
  /// The result of `routes(group)[i]` is row `first_row(group) + i`.
  int64_t first_row(int group) const { return rows_from_[group].first; }
  int64_t token_of(int64_t row) const { return token_of_row_[row]; }

  /// How many tokens go to `group`.
  int64_t tokens_for(int group) const { return group_visits_[group].index + 1; }
  std::span<const Delivery> deliveries(int64_t token) const {
    return part(deliveries_, {first_delivery_[token], first_delivery_[token + 1] - first_delivery_[token]});
  }
  /// The result row for each slot, or `kNoRow`.
  std::span<const std::int32_t> rows(int64_t token) const { return std::span(rows_).subspan(token * slots_, slots_); }

 private:
  /// The latest token that used an expert or a group, and the row or position that it got.
  struct Visit {
    std::int32_t token = -1;
    std::int32_t index = -1;
  };

  template <class T>
  static std::span<const T> part(const std::vector<T>& all, Range range) {
    return std::span(all).subspan(range.first, range.count);
  }

  void count_rows(const ConstTensorView& ids, const ExpertMap& experts);
  void assign_rows(const ExpertMap& experts);
  void assign_factors(const ConstTensorView& input_weights);
  /// Whether a slot of `token` needs a new row of the expert that has had this latest `visit`.
  bool needs_row(Visit& visit, std::int32_t token) const {
    return std::exchange(visit.token, token) != token || weighs_inputs_;
  }

  int source_ = 0;
  bool weighs_inputs_ = false;
  Range tokens_;
  int64_t slots_ = 0;
  std::vector<std::int32_t> rows_;
  std::vector<Route> routes_;
  std::vector<float> factors_;
  std::vector<std::int32_t> token_of_row_;
  std::vector<Range> rows_from_;        ///< By group.
  std::vector<std::int32_t> next_row_;  ///< By expert.
  std::vector<Delivery> deliveries_;
  std::vector<std::int32_t> first_delivery_;
  std::vector<Visit> expert_visits_;
  std::vector<Visit> group_visits_;
};

}  // namespace symfuse::detail
