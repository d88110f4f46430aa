#pragma once

#include <optional>

#include "collectives/flow.h"
#include "runtime/collective.h"
#include "symfuse/collectives.h"
#include "symfuse/tensor.h"

namespace symfuse::detail {

/// Carries out a collective's flows. Each type of device has one of its own; what they do alike is here.
class Mover {
 public:
  /// How a PE's input relates to the rest of the call.
  struct Offer {
    std::span<const std::byte> input;
    std::span<std::byte> out{};
    /// Whether they overlap in the one way that the algorithm allows for. After any other the input is copied.
    bool in_place = false;
    /// As in `Gatherer::offer`.
    int64_t longest = -1;
    Fate fate = Fate::kKept;
    /// Whether each PE knows where its data belongs in the others' `out`. Only then can a network write straight there.
    bool has_known_places = false;
    std::optional<Division> division{};
  };

  // Inside `open`. A view must be contiguous, and `out` of `type`.
  std::span<const std::byte> input(std::string_view name, const ConstTensorView& view) const;
  std::span<std::byte> output(const TensorView& out, DType type) const;
  void offer(Signature& opening, const Offer& offer);

  /// Right after `open`.
  virtual void learn_offers() = 0;

  /// Up to this length of input, every PE of an all-reduce reduces everything: that saves the second round of waiting.
  virtual int64_t one_step_bytes() const = 0;

  // The rest is collective.

  /// Copies what comes from each source to `out`, at `place(source)`.
  virtual void copy(const Flow& flow, std::span<std::byte> out, PlaceOf place) = 0;

  /// Reduces this PE's pieces, which are as long as `out`, into it.
  virtual void reduce(const Flow& flow, std::span<std::byte> out, DType type, ReduceOp op) = 0;

  /// Each PE reduces a share of `out`, and all of them end up with every share.
  virtual void reduce_shares(std::span<std::byte> out, DType type, ReduceOp op);

  /// Whether a call with a root, on `bytes`, would crowd the root's link. The next two then share out the work.
  virtual bool crowds_the_root(int64_t bytes) const = 0;

  /// The root sends each other PE a share of `data`, and they send theirs to each other.
  void broadcast_in_shares(std::span<std::byte> data, int root);

  /// Each PE reduces a share of `bytes`, and sends it to the root's `out`.
  void reduce_in_shares(int64_t bytes, std::span<std::byte> out, int root, DType type, ReduceOp op);

 protected:
  /// Some bytes, cut into whole cache lines for each PE. It is also the flow's `piece` that gives each reader its own.
  struct Shares {
    Shares(int64_t bytes, int pes) : bytes(bytes), longest(round_up(ceil_div(bytes, pes), kCacheLine)) {}

    Range operator[](int rank) const { return Range{0, bytes}.part(rank * longest, longest); }
    Range operator()(int /*source*/, int reader) const { return (*this)[reader]; }

    int64_t bytes;
    int64_t longest;
  };

  Mover(Collective& call, Device device) : call_(call), device_(device) {}
  ~Mover() = default;

  /// With `separate`, the input overlaps the output, and has to be copied.
  virtual void offer_first(Signature& opening, const Offer& offer, bool separate) = 0;
  /// Collective. Offers another input in the middle of a call.
  virtual void offer_next(std::span<const std::byte> input) = 0;

  Collective& call_;
  const Device device_;
};

/// Runs `body` with a mover for this GPU.
void move_on_gpu(Collective& call, Device device, Stream stream, FunctionRef<void(Collective&, Mover&)> body);

}  // namespace symfuse::detail
