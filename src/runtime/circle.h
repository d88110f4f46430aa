#pragma once

#include "runtime/collective.h"

namespace symfuse::detail {

/// Some ranks of a call that exchange among themselves: this one, and others at even distances. They are its *members*,
/// numbered from 0. Signals count for each pair of ranks, so circles that share no second rank do not disturb each
/// other.
class Circle {
 public:
  /// The `size` consecutive ranks among which this one falls.
  static Circle group(Collective& call, int size) { return {call, call.rank() / size * size, 1, size}; }
  /// From each such group, the rank that has this one's place in it.
  static Circle rail(Collective& call, int group_size) {
    return {call, call.rank() % group_size, group_size, call.size() / group_size};
  }

  Collective& call() const { return call_; }
  int size() const { return size_; }
  int me() const { return (call_.rank() - first_) / stride_; }
  int rank_of(int member) const { return first_ + member * stride_; }
  bool contains(int rank) const { return rank >= first_ && rank < rank_of(size_) && (rank - first_) % stride_ == 0; }

  /// Each starts with the next one, so that they do not all turn to the same peer at once.
  template <class Visit>
  void for_each_other(Visit visit) const {
    for (int step = 1, own = me(); step < size_; ++step) visit((own + step) % size_);
  }

  std::byte* mapped(int member, Address address) const { return call_.mapped(rank_of(member), address); }
  void send(int member, Address dest, std::span<const std::byte> source) const {
    call_.send(rank_of(member), dest, source);
  }
  void signal(Channel channel, int member, Address dest = {}, std::span<const std::byte> source = {}) const {
    call_.send_and_signal(channel, rank_of(member), dest, source);
  }

  /// Consumes a signal from each other member that `sends` one.
  void await(Channel channel, FunctionRef<bool(int member)> sends) const {
    if (size_ == 1) return;
    call_.await(channel,
                [&](int rank) { return rank != call_.rank() && contains(rank) && sends((rank - first_) / stride_); });
  }
  void await(Channel channel) const {
    await(channel, [](int /*member*/) { return true; });
  }

 private:
  Circle(Collective& call, int first, int stride, int size)
      : call_(call), first_(first), stride_(stride), size_(size) {}

  Collective& call_;
  int first_;
  int stride_;
  int size_;
};

}  // namespace symfuse::detail
