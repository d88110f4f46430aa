#pragma once

#include <algorithm>
#include <array>

#include "base/float_mode.h"
#include "collectives/gatherer.h"
#include "collectives/mover.h"

namespace symfuse::detail {

class CpuMover final : public Mover {
 public:
  explicit CpuMover(Collective& call) : Mover(call, {}), gatherer_(call) {}

  void learn_offers() override { gatherer_.learn_offers(); }
  int64_t one_step_bytes() const override { return call_.longest_payload(); }

  void copy(const Flow& flow, std::span<std::byte> out, PlaceOf place) override { gatherer_.copy(flow, out, place); }

  void reduce(const Flow& flow, std::span<std::byte> out, DType type, ReduceOp op) override {
    gatherer_.reduce(flow, out, Reducer{kernel(type, op), out, type, call_.size()});
  }

  void reduce_shares(std::span<std::byte> out, DType type, ReduceOp op) override {
    if (gatherer_.are_inputs_mapped()) return Mover::reduce_shares(out, type, op);
    const Shares shares(std::ssize(out), call_.size());
    const Range mine = shares[call_.rank()];
    gatherer_.reduce_and_share({shares, shares.longest, false}, out,
                               Reducer{kernel(type, op), out.subspan(mine.first, mine.count), type, call_.size()});
  }

  bool crowds_the_root(int64_t bytes) const override {
    return !call_.group().is_mapped() && call_.size() > 2 && bytes > 32 * kKiB;
  }

 private:
  struct SeparateInput {
    Pages copy;
  };

  /// Reduces the stretches of a flow, whose pieces for this PE are as long as `out`, into it.
  struct Reducer {
    Reduce kernel;
    std::span<std::byte> out;
    DType type;
    int pes;

    void operator()(int64_t offset, PartFrom parts) const {
      const std::span first = parts(0);
      if (first.empty()) return;
      std::array<const std::byte*, kMaxPes> terms;
      for (int rank = 0; rank < pes; ++rank) terms[rank] = rank == 0 ? first.data() : parts(rank).data();
      const StandardFloatMode mode;
      kernel(&out[offset], terms.data(), pes, std::ssize(first) / size_of(type));
    }
  };

  Reduce kernel(DType type, ReduceOp op) const {
    return call_.job().kernels().reduce.by_type[static_cast<int>(type)].by_op[static_cast<int>(op)];
  }

  void offer_first(Signature& opening, const Offer& offer, bool separate) override {
    std::span input = offer.input;
    if (separate) {
      Pages& copy = call_.state<SeparateInput>().copy;
      copy.reserve(std::ssize(input), "a copy of an input that overlaps its output");
      std::copy(input.begin(), input.end(), copy.data());
      input = {copy.data(), input.size()};
    }
    gatherer_.offer(opening, input, offer.longest, offer.fate, offer.division);
    if (offer.has_known_places) gatherer_.offer_output(offer.out);
  }

  void offer_next(std::span<const std::byte> input) override { gatherer_.offer_next(input); }

  Gatherer gatherer_;
};

/// `Collective::run`, whose `body(call, mover)` gets the mover of `device`. On CPUs a short collective takes a few
/// hundred nanoseconds, so `body` is a template, and calls their mover directly.
template <class Body>
void run_with_mover(Group& group, std::string_view name, Device device, Stream stream, Body body) {
  Collective::run(group, name, [&](Collective& call) {
    if (!device.is_cpu()) return move_on_gpu(call, device, stream, body);
    CpuMover mover(call);
    body(call, mover);
  });
}

}  // namespace symfuse::detail
