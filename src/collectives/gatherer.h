#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "collectives/fetcher.h"
#include "collectives/flow.h"
#include "runtime/collective.h"
#include "runtime/window.h"

namespace symfuse::detail {

/// Brings each PE the pieces of its peers' inputs that it needs: the one engine under all collectives.
class Gatherer {
 public:
  explicit Gatherer(Collective& call) : call_(call) {}

  /// Inside `open`. `longest` bounds every PE's input and is the same on all, or is negative if that is not known yet.
  void offer(Signature& opening, std::span<const std::byte> input, int64_t longest, Fate fate,
             const std::optional<Division>& division = {});

  /// Right after `offer`: the memory that `copy` or `reduce_and_share` will fill.
  void offer_output(std::span<std::byte> out);

  /// Right after `open`.
  void learn_offers();

  /// Collective. Offers another input in the middle of a call.
  void offer_next(std::span<const std::byte> input);

  /// Whether every PE can load from the others' inputs.
  bool are_inputs_mapped() const { return way_ == Way::kInOpening || way_ == Way::kInPlace; }

  // The rest is collective.

  /// Copies what comes from each source to `out`, at `place(source)`. In a shared flow that is the same place on every
  /// PE.
  void copy(const Flow& flow, std::span<std::byte> out, PlaceOf place);

  /// This PE's pieces are as long as `out`, into which `consume` reduces them, in whole elements of any type.
  void reduce(const Flow& flow, std::span<std::byte> out, Consume consume);

  /// For inputs that are not mapped, with a piece for each reader. `consume` reduces this PE's into the same range of
  /// `out`, and every PE ends up with all of it.
  void reduce_and_share(const Flow& flow, std::span<std::byte> out, Consume consume);

 private:
  /// A call takes the first that applies.
  enum class Way {
    kDivided,    ///< On a team that is not mapped, the opening brings each reader its own piece, if those are short.
    kInOpening,  ///< Short inputs ride in the call's opening exchange, and cost no other.
    kRelayed,    ///< On a team that is not mapped, a `Relay` sends them.
    kInPlace,    ///< Inputs that all lie in symmetric memory are read where they are.
    kFetched,    ///< Those that are all unchanged since an earlier call go to the `Fetcher`, if the flow suits it.
    kStaged,     ///< Any others pass through a `Stager`.
  };

  /// What a PE tells the others of an input that does not ride along.
  struct Offer {
    Heap::Location location;
    const std::byte* address = nullptr;
    bool may_be_fetched = false;
  };

  struct State {
    std::vector<const std::byte*> inputs;
    Fetcher fetcher;
  };

  bool is_fetched(const Flow& flow) const { return way_ == Way::kFetched && state_.fetcher.suits(flow); }
  bool is_staged() const { return way_ == Way::kStaged || way_ == Way::kFetched; }
  void run(const Flow& flow, Consume consume);

  Collective& call_;
  State& state_ = call_.state<State>();
  std::span<const std::byte> input_;
  Fate fate_ = Fate::kKept;
  Offer offer_;
  std::optional<Window> window_;
  bool has_window_ = false;
  Way way_ = Way::kStaged;
};

}  // namespace symfuse::detail
