#include "runtime/transport/network/network_transport.h"

#include <utility>

namespace symfuse::detail {
namespace {

/// The most data in one message. A long transfer in pieces shows that it is moving, and lets notices pass it.
constexpr int64_t kLongestMessage = 4 * kMiB;

bool is_near(int pe, Address address) { return address.segment->base(pe) != nullptr; }

MessageHead atomic_head(Address word, const AtomicRequest& request) { return {.word = Place(word), .atomic = request}; }

AtomicRequest as_atomic(std::uint64_t value, SignalOp op) {
  return {op == SignalOp::kSet ? AtomicOp::kSwap : AtomicOp::kAdd, sizeof value, value, 0};
}

class NetworkTransport final : public Transport {
 public:
  NetworkTransport(std::unique_ptr<Transport> nearby, Network& network)
      : nearby_(std::move(nearby)), network_(network) {}

  void put(int pe, Address dest, std::span<const std::byte> source) override {
    if (is_near(pe, dest)) return nearby_->put(pe, dest, source);
    const Tickets tickets = write(pe, dest, source);
    if (source.size() > Outbox::kLongestCopied) await(tickets);
  }

  void get(int pe, std::span<std::byte> dest, Address source) override {
    is_near(pe, source) ? nearby_->get(pe, dest, source) : await(read(pe, dest, source));
  }

  bool start_put(int pe, Address dest, std::span<const std::byte> source) override {
    if (is_near(pe, dest)) return false;
    write(pe, dest, source);
    return true;
  }

  bool start_get(int pe, std::span<std::byte> dest, Address source) override {
    if (is_near(pe, source)) return false;
    read(pe, dest, source);
    return true;
  }

  void finish_started() override { network_.await_all(); }

  std::uint64_t atomic(int pe, Address word, const AtomicRequest& request) override {
    if (is_near(pe, word)) return nearby_->atomic(pe, word, request);
    std::uint64_t before = 0;
    network_.await(network_.post([&](Outbox& outbox) {
      outbox.request(pe, atomic_head(word, request), {.answered = true, .answer_value = &before});
    }));
    return before;
  }

  void post_atomic(int pe, Address word, const AtomicRequest& request) override {
    if (is_near(pe, word)) return nearby_->post_atomic(pe, word, request);
    write(pe, word, {}, word, request);
  }

  void signal(int pe, Address flag, std::uint64_t value, SignalOp op) override {
    is_near(pe, flag) ? nearby_->signal(pe, flag, value, op) : post_atomic(pe, flag, as_atomic(value, op));
  }

  void put_signal(int pe, Address dest, std::span<const std::byte> source, Address flag, std::uint64_t value,
                  SignalOp op) override {
    if (is_near(pe, flag)) return nearby_->put_signal(pe, dest, source, flag, value, op);
    const Tickets tickets = write(pe, dest, source, flag, as_atomic(value, op));
    if (source.size() > Outbox::kLongestCopied) await(tickets);
  }

  void start_put_signal(int pe, Address dest, std::span<const std::byte> source, Address flag, std::uint64_t value,
                        SignalOp op) override {
    if (is_near(pe, flag)) return nearby_->start_put_signal(pe, dest, source, flag, value, op);
    write(pe, dest, source, flag, as_atomic(value, op));
  }

  void fence() override {
    nearby_->fence();
    network_.post([](Outbox& outbox) { outbox.fence(); }, Network::Departure::kWithNext);
  }

  void quiet() override {
    nearby_->quiet();
    network_.post([](Outbox& outbox) { outbox.ask_for_confirmation(); });
    network_.await_all();
  }

  std::byte* peer_pointer(int pe, Address address) override {
    return is_near(pe, address) ? nearby_->peer_pointer(pe, address) : nullptr;
  }

 private:
  struct Tickets {
    Outbox::Ticket first;
    Outbox::Ticket last;
  };

  void await(Tickets tickets) {
    for (Outbox::Ticket ticket = tickets.first; ticket <= tickets.last; ++ticket) network_.await(ticket);
  }

  /// Posts a message for each piece of a transfer of `bytes`, and at least one.
  Tickets in_pieces(int64_t bytes, Network::Departure departure, FunctionRef<void(Outbox&, Range piece)> send) {
    Tickets tickets{};
    const auto send_all = [&](Outbox& outbox) {
      tickets.first = outbox.latest() + 1;
      for (int64_t done = 0; done == 0 || done < bytes; done += kLongestMessage) {
        send(outbox, Range{0, bytes}.part(done, kLongestMessage));
      }
    };
    tickets.last = network_.post(send_all, departure);
    return tickets;
  }

  /// With a `word`, the last piece also applies `request` to it.
  Tickets write(int pe, Address dest, std::span<const std::byte> source, Address word = {},
                const AtomicRequest& request = {}) {
    const bool is_plain_and_short = word.segment == nullptr && source.size() <= Outbox::kLongestCopied;
    const auto departure = is_plain_and_short ? Network::Departure::kWithNext : Network::Departure::kNow;
    return in_pieces(std::ssize(source), departure, [&](Outbox& outbox, Range piece) {
      const bool applies = word.segment != nullptr && piece.end() == std::ssize(source);
      MessageHead head = applies ? atomic_head(word, request) : MessageHead{};
      if (piece.count > 0) head.data = Place(dest + piece.first);
      outbox.request(pe, head, {source.subspan(piece.first, piece.count)});
      if ((applies ? word : dest).segment->completion() == Completion::kByQuiet) outbox.mark_unconfirmed(pe);
    });
  }

  Tickets read(int pe, std::span<std::byte> dest, Address source) {
    return in_pieces(std::ssize(dest), Network::Departure::kNow, [&](Outbox& outbox, Range piece) {
      const auto bytes = static_cast<std::uint64_t>(piece.count);
      outbox.request(pe, {.kind = MessageKind::kRead, .value = bytes, .data = Place(source + piece.first)},
                     {.answered = true, .answer_data = dest.subspan(piece.first, bytes)});
    });
  }

  const std::unique_ptr<Transport> nearby_;
  Network& network_;
};

}  // namespace

std::unique_ptr<Transport> make_network_transport(std::unique_ptr<Transport> nearby, Network& network) {
  return std::make_unique<NetworkTransport>(std::move(nearby), network);
}

}  // namespace symfuse::detail
