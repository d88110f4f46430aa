#include "collectives/gatherer.h"

#include "base/handover.h"
#include "collectives/pooled.h"
#include "collectives/relay.h"
#include "collectives/stager.h"

namespace symfuse::detail {

void Gatherer::offer(Signature& opening, std::span<const std::byte> input, int64_t longest, Fate fate,
                     const std::optional<Division>& division) {
  input_ = input;
  fate_ = fate;
  if (division && division->longest <= call_.longest_payload() && !call_.group().is_mapped()) {
    way_ = Way::kDivided;
    opening.carry(input, division->part);
  } else if (longest >= 0 && longest <= call_.longest_payload()) {
    way_ = Way::kInOpening;
    opening.carry(input);
  } else if (call_.size() > 1 && !call_.group().is_mapped()) {
    way_ = Way::kRelayed;
    opening.carry(std::as_bytes(std::span(&has_window_, 1)));
  } else {
    way_ = Way::kStaged;  // Unless all offers allow better.
    offer_ = {
        .location = fate == Fate::kOverwritten ? Heap::Location{} : call_.group().heap().locate(input),
        .address = input.data(),
        .may_be_fetched = call_.job().reads_directly() && fate == Fate::kKept && state_.fetcher.is_unchanged(input)};
    opening.carry(std::as_bytes(std::span(&offer_, 1)));
  }
}

void Gatherer::offer_output(std::span<std::byte> out) {
  has_window_ = way_ == Way::kRelayed && !call_.group().on_one_host();
  if (has_window_) window_.emplace(call_, out);
}

void Gatherer::learn_offers() {
  state_.inputs.resize(call_.size());
  for (int rank = 0; rank < call_.size() && window_; ++rank) {
    if (!call_.payload_as<bool>(rank)) window_.reset();  // Only if all have one.
  }
  if (way_ != Way::kStaged) return;
  const auto all_offers = [&](auto allow) {
    for (int rank = 0; rank < call_.size(); ++rank) {
      if (!allow(call_.payload_as<Offer>(rank))) return false;
    }
    return true;
  };
  if (all_offers([](const Offer& offer) { return offer.may_be_fetched; })) way_ = Way::kFetched;
  if (call_.size() == 1 || all_offers([](const Offer& offer) { return offer.location.found(); })) way_ = Way::kInPlace;
  for (int rank = 0; rank < call_.size(); ++rank) {
    const auto offer = call_.payload_as<Offer>(rank);
    const bool is_mapped = way_ == Way::kInPlace && rank != call_.rank();
    state_.inputs[rank] =
        is_mapped ? call_.mapped(rank, call_.group().heap().address_of(offer.location)) : offer.address;
  }
}

void Gatherer::offer_next(std::span<const std::byte> input) {
  call_.open([&](Signature& opening) { offer(opening, input, -1, Fate::kKept); });
  learn_offers();
}

void Gatherer::copy(const Flow& flow, std::span<std::byte> out, PlaceOf place) {
  if (is_fetched(flow) && state_.fetcher.copy(call_, flow, state_.inputs, out, place)) return;
  if (is_staged()) return Stager(call_, flow, input_).copy(out, place);
  if (way_ == Way::kRelayed && window_ && (flow.shared || flow.even))
    return Relay(call_, flow, input_, window_).copy(out, place);
  const Stores stores = stores_for_output(call_, std::ssize(out));
  run(flow, [&](int64_t offset, PartFrom parts) {
    for (int source = 0; source < call_.size(); ++source) {
      const std::span part = parts(source);
      if (!part.empty()) copy_bytes(&out[place(source) + offset], part.data(), std::ssize(part), stores);
    }
  });
}

void Gatherer::reduce(const Flow& flow, std::span<std::byte> out, Consume consume) {
  if (call_.size() == 2 && is_fetched(flow) && state_.fetcher.reduce(call_, flow, state_.inputs, out, consume)) return;
  is_staged() ? Stager(call_, flow, input_).consume(consume) : run(flow, consume);
}

void Gatherer::reduce_and_share(const Flow& flow, std::span<std::byte> out, Consume consume) {
  if (is_staged()) return Stager(call_, flow, input_).consume_and_answer(consume, out);
  Relay(call_, flow, input_, window_).consume(consume, fate_ == Fate::kOverwritten, out);
}

/// For the ways that only hand over parts.
void Gatherer::run(const Flow& flow, Consume consume) {
  const int me = call_.rank();
  if (way_ == Way::kRelayed) {
    Relay(call_, flow, input_, window_).consume(consume, fate_ == Fate::kOverwritten, {});
  } else if (way_ == Way::kInPlace) {
    consume_on_pool(call_, flow, consume, 0, flow.longest,
                    [&](int source) { return bytes_of(state_.inputs[source], flow.piece(source, me)); });
    call_.finish_reading();
  } else if (way_ == Way::kDivided) {
    consume(0, [&](int source) { return bytes_of(call_.payload(source), {0, flow.piece(source, me).count}); });
  } else {
    consume(0, [&](int source) { return bytes_of(call_.payload(source), flow.piece(source, me)); });
    for (int source = 0; source < call_.size(); ++source) {
      const Range piece = flow.piece(source, me);
      if (source != me && piece.count > 4 * kCacheLine) hand_back(call_.payload(source) + piece.first, piece.count);
    }
  }
}

}  // namespace symfuse::detail
