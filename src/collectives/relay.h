#pragma once

#include <optional>
#include <span>

#include "collectives/flow.h"
#include "runtime/window.h"

namespace symfuse::detail {

/// Carries out a flow on a team that is not mapped. Each PE sends its pieces a chunk at a time, straight from its
/// input, and a round ahead of the one that it consumes. A chunk and its signal are one message.
class Relay {
 public:
  /// `window`, if there is one, is open on the output.
  Relay(Collective& call, const Flow& flow, std::span<const std::byte> input, const std::optional<Window>& window)
      : call_(call), flow_(flow), input_(input), window_(window) {}

  /// As `Gatherer::reduce_and_share`, or `reduce` without `answers`. With `overwrites`, `consume` writes over the
  /// input.
  void consume(Consume consume, bool overwrites, std::span<std::byte> answers);

  /// As `Gatherer::copy`, for a shared or an even flow, and with a window.
  void copy(std::span<std::byte> out, PlaceOf place);

 private:
  /// Data to be consumed, or to be copied to the output.
  enum class Load { kInput, kOutput };

  void plan(int64_t longest_chunk, int loads);
  Range chunk_of(int64_t round, int source, int reader) const {
    return flow_.piece(source, reader).part(round * chunk_, chunk_);
  }
  Address lane(Load load, int64_t round, int sender) const;
  bool lands_in_place(int rank) const { return window_ && window_->joins(rank); }

  using DataFor = FunctionRef<std::span<const std::byte>(int reader)>;

  /// Sends everyone their data, which belongs at `offset` in their output.
  void send_output(Channel channel, int64_t round, DataFor data_for, int64_t offset);
  /// Waits for the same from everyone, and sees to it that each lies at its `range` of `out`.
  void collect_output(Channel channel, int64_t round, std::span<std::byte> out, FunctionRef<Range(int rank)> range);

  Collective& call_;
  const Flow& flow_;
  const std::span<const std::byte> input_;
  const std::optional<Window>& window_;
  int loads_ = 0;
  int64_t chunk_ = 0;
  int64_t rounds_ = 0;
  Address workspace_;
};

}  // namespace symfuse::detail
