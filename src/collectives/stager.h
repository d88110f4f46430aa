#pragma once

#include <span>

#include "collectives/flow.h"
#include "runtime/collective.h"

namespace symfuse::detail {

/// Carries out a flow on a mapped team, through *lanes* in the workspace that hold a chunk of a piece each.
///
/// A cache line passes between two cores fastest if each writes it after reading it (base/handover.h). So wherever a
/// lane has one reader, that PE refills it with what goes the other way.
class Stager {
 public:
  Stager(Collective& call, const Flow& flow, std::span<const std::byte> input)
      : call_(call), flow_(flow), input_(input) {}

  // As `Gatherer::copy`, `reduce` and `reduce_and_share`.
  void copy(std::span<std::byte> out, PlaceOf place);
  void consume(Consume consume);  ///< Each reader has a piece of its own.
  void consume_and_answer(Consume consume, std::span<std::byte> answers);

 private:
  /// The same `bytes` of each chunk of a round: what one thread moves.
  struct Share {
    int64_t round;
    Range bytes;

    Share next() const { return {round + 1, bytes}; }
  };

  /// Where a share of what comes from `source` lies.
  using LaneOf = FunctionRef<std::byte*(int source)>;
  using Read = FunctionRef<void(Share share, LaneOf lane_of)>;

  bool has_many_readers() const { return flow_.shared && call_.size() > 2; }

  /// For lanes with one reader. Each pair of PEs has two, which they swap in every round: `read` refills them.
  void trade(Read read);
  /// For lanes with many. Each PE fills two of its own, in turn.
  void publish(Read read);

  void plan(int64_t lanes, int64_t lanes_in_a_round);
  void fill_first_chunks();
  void meet(Channel channel);

  std::byte* lane(int owner, int64_t index, Share share) const {
    return call_.mapped(owner, workspace_ + index * chunk_ + share.bytes.first);
  }
  int64_t offset_of(Share share) const { return share.round * chunk_ + share.bytes.first; }
  Range part(Share share, int source, int reader) const {
    return flow_.piece(source, reader).part(offset_of(share), share.bytes.count);
  }
  std::span<const std::byte> input_for(Share share, int reader) const {
    return bytes_of(input_.data(), part(share, call_.rank(), reader));
  }
  void consume_share(Consume consume, Share share, LaneOf lane_of) const;

  void for_each_share(int64_t round, const char* name, FunctionRef<void(Share)> body) const;
  void for_each_peer(FunctionRef<void(int rank)> body) const;

  Collective& call_;
  const Flow& flow_;
  const std::span<const std::byte> input_;
  int64_t chunk_ = 0;
  int64_t rounds_ = 0;
  Address workspace_;
};

}  // namespace symfuse::detail
