#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "collectives/flow.h"
#include "runtime/collective.h"
#include "runtime/window.h"

namespace symfuse::detail {

/// Brings each PE the pieces of its peers' inputs that it needs: the one engine under all collectives. It takes the
/// first of four ways that applies.
///
/// - Short inputs ride in the call's opening exchange, and cost no other.
/// - Inputs that all lie in symmetric memory, and are mapped, are read where they are.
/// - On a mapped team, any other is staged in its owner's workspace, in chunks that stay in the cache.
/// - Otherwise it is sent to its readers' workspaces, a round ahead of the one that they consume. What only needs
///   copying goes from other hosts straight into the output.
class Gatherer {
 public:
  explicit Gatherer(Collective& call) : call_(call) {}

  /// Inside `open`. `longest` bounds every PE's input and is the same on all, or is negative if that is not known yet.
  /// With `overwritten`, this PE's results will replace bytes that its peers read.
  void offer(Signature& opening, std::span<const std::byte> input, int64_t longest, bool overwritten);

  /// Right after `offer`: the memory that `copy` or `run_and_answer` will fill.
  void offer_output(std::span<std::byte> out);

  /// Right after `open`.
  void learn_offers();

  /// Collective. Offers another input in the middle of a call.
  void offer_next(std::span<const std::byte> input);

  /// Whether the inputs go through the workspace.
  bool is_staged() const { return !in_place_ && call_.size() > 1; }

  /// Collective. Stretches are whole elements of any type.
  void run(const Flow& flow, Consume consume);

  /// `run`, which copies what comes from each source to `out`, at `place(source)`. In a shared flow that is the same
  /// place on every PE.
  void copy(const Flow& flow, std::span<std::byte> out, PlaceOf place);

  /// `run`, for staged inputs in which each reader has a piece of its own. `consume` answers each stretch by writing
  /// the same range of `answers`, and every PE ends up with every reader's answers.
  void run_and_answer(const Flow& flow, Consume consume, std::span<std::byte> answers);

 private:
  struct Buffers {
    std::vector<const std::byte*> inputs;
    std::vector<std::span<const std::byte>> parts;
  };

  void read_in_place(const Flow& flow, Consume consume);
  void read_staged(const Flow& flow, Consume consume, std::span<std::byte> answers);
  void answer(const Flow& flow, std::span<std::byte> answers, Address buffer, int64_t offset, int64_t chunk);

  Collective& call_;
  Buffers& buffers_ = call_.state<Buffers>();
  std::span<const std::byte> input_;
  Heap::Location location_;
  std::optional<Window> window_;
  bool overwritten_ = false;
  bool rides_along_ = false;
  bool in_place_ = false;
};

}  // namespace symfuse::detail
