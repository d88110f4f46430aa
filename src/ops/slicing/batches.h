#pragma once

#include <vector>

#include "runtime/collective.h"
#include "symfuse/tensor.h"

namespace symfuse::detail {

/// What each PE tells the others about its batch.
struct BatchSize {
  int64_t tokens;
  int64_t slots = 0;
};

/// Who brings which tokens to a layer's call, and the round of each. All PEs derive the same.
///
/// The team falls into *groups* of consecutive ranks, which slice the same matrices; with whole experts, each is one
/// PE. In a round, every PE of a group holds the tokens of all of them, in the order of the ranks: the group's *pool*.
/// If all PEs have the same tokens, those are every group's pool.
class Batches {
 public:
  /// After an `open` whose payload was each PE's `BatchSize`.
  void learn(const Collective& call, int group_size, bool are_same);

  int group_size() const { return group_size_; }
  int groups() const { return static_cast<int>(sizes_.size()) / group_size_; }
  bool are_same() const { return are_same_; }

  const BatchSize& of_rank(int rank) const { return sizes_[rank]; }
  /// The tokens that a group is home to in all rounds, at most, and the most slots that they have.
  const BatchSize& of_group(int group) const { return groups_[group]; }
  /// The most of each that any PE has.
  const BatchSize& largest() const { return largest_; }

  int64_t rounds() const { return rounds_; }
  void cut(int64_t rounds) { rounds_ = rounds; }
  /// Cuts the fewest rounds, from `fewest` on, with which it `fits`. If there are none, it cuts a round for each token
  /// and returns false.
  bool cut_to_fit(int64_t fewest, FunctionRef<bool()> fits);

  // No round is larger than the first.

  /// In the rank's own batch.
  Range tokens(int rank, int64_t round) const { return even_part(sizes_[rank].tokens, rounds_, round); }
  /// Where those lie in its group's pool.
  Range in_pool(int rank, int64_t round) const;
  int64_t pool_size(int group, int64_t round) const { return in_pool((group + 1) * group_size_ - 1, round).end(); }
  /// The part of its pool that a group is *home* to: it adds up these tokens' results. All of it, or an even part of
  /// tokens that all have.
  Range home(int group, int64_t round) const;

 private:
  std::vector<BatchSize> sizes_;
  std::vector<BatchSize> groups_;
  BatchSize largest_{};
  int group_size_ = 1;
  bool are_same_ = false;
  int64_t rounds_ = 0;
};

/// Inside `open`: has the PEs compare whether they claim the same tokens, and if so, a hash of them. `more(token)` is
/// the hash of whatever else belongs to a row of `x`.
void compare_tokens(Collective& call, Signature& signature, bool are_same, const ConstTensorView& x,
                    FunctionRef<std::uint64_t(int64_t token)> more);

}  // namespace symfuse::detail
