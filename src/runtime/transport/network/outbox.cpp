#include "runtime/transport/network/outbox.h"

#include <algorithm>
#include <utility>

#include "base/copy.h"
#include "base/errors.h"

namespace symfuse::detail {

void Outbox::clear() {
  under_way_.clear();
  answers_.clear();
  backlog_.store(0, std::memory_order_release);
}

void Outbox::request(int pe, MessageHead head, const Contents& contents) {
  Peer& peer = peers_[pe];
  const Ticket ticket = next_ticket_++;
  head.number = peer.next_number++;
  head.fenced = peer.fenced;
  head.ticket = contents.answered ? ticket : 0;
  send(begin(pe, head, contents, ticket));
}

void Outbox::answer(int pe, const MessageHead& head, Wire::Bytes data, std::shared_ptr<std::byte> owner) {
  Message& message = begin(pe, head, {data}, 0);
  message.owner = std::move(owner);
  send(message);
}

void Outbox::tell_all(const MessageHead& head, Wire::Bytes data) {
  for (const int pe : board_.hosts().others()) send(begin(pe, head, {data}, next_ticket_++));
}

void Outbox::fence() {
  for (Peer& peer : peers_) peer.fenced = peer.next_number;
}

void Outbox::ask_for_confirmation() {
  for (int pe = 0; pe < board_.pes(); ++pe) {
    if (std::exchange(peers_[pe].unconfirmed, false)) request(pe, {}, {.answered = true});
  }
}

bool Outbox::has_ended(Ticket ticket) const {
  // It is among the latest, if it is there at all.
  const auto found = std::find_if(under_way_.rbegin(), under_way_.rend(),
                                  [&](const Message& message) { return message.ticket <= ticket; });
  return found == under_way_.rend() || found->ticket != ticket;
}

Outbox::Message& Outbox::begin(int pe, const MessageHead& head, const Contents& contents, Ticket ticket) {
  if (spare_.empty()) spare_.emplace_back();
  Message& message = spare_.front();
  message.outbox = this;
  message.self = spare_.begin();
  message.ticket = ticket;
  message.pe = pe;
  message.head = head;
  message.head.source = board_.pe();
  message.contents = contents;
  if (contents.data.size() <= kLongestCopied) {
    message.copy.assign(contents.data.begin(), contents.data.end());
    message.contents.data = message.copy;
  }
  std::list<Message>& list = ticket != 0 ? under_way_ : answers_;
  list.splice(list.end(), spare_, message.self);
  backlog_.store(std::ssize(under_way_), std::memory_order_release);
  return message;
}

void Outbox::send(Message& message) {
  message.transfers = 1;
  if (wire_ == nullptr || peers_[message.pe].broken) return message.on_ended(false);
  ++traffic_.messages;
  traffic_.bytes += std::ssize(message.contents.data);
  track(message, wire_->send(message.pe, std::as_bytes(std::span(&message.head, 1)), message.contents.data, message));
}

void Outbox::track(Message& message, Wire::Outcome outcome) {
  if (outcome != Wire::Outcome::kUnderWay) message.on_ended(outcome == Wire::Outcome::kDone);
}

void Outbox::Message::on_ended(bool done) noexcept {
  if (!done) {
    outbox->board_.note_absence(pe, Presence::kUnreachable);
    outbox->give_up_on_answer(*this);
  }
  --transfers;
  outbox->end_if_over(*this);
}

/// A read from a PE that is gone has no result. A write to it is harmless, as it is in shared memory. But if only the
/// link is known to be gone, the PE may live on without the write, and `quiet` must not say that it has arrived.
void Outbox::give_up_on_answer(Message& message) {
  const Presence presence = board_.presence(message.pe);
  const bool is_confirmation =
      std::exchange(message.contents.answered, false) && message.head.kind == MessageKind::kWrite;
  if (!message.contents.answer_data.empty()) {
    board_.fail(peer_lost("get", message.pe, presence));
  } else if (message.contents.answer_value != nullptr) {
    board_.fail(peer_lost("atomic", message.pe, presence));
  } else if (is_confirmation && presence == Presence::kUnreachable) {
    board_.fail(peer_lost("quiet", message.pe, presence));
  }
}

void Outbox::end_if_over(Message& message) {
  if (message.transfers > 0 || message.contents.answered) return;
  message.owner.reset();
  spare_.splice(spare_.begin(), message.ticket != 0 ? under_way_ : answers_, message.self);
  backlog_.store(std::ssize(under_way_), std::memory_order_release);
}

void Outbox::on_answer(const MessageHead& head, const Wire::Payload& payload) {
  const auto found = std::find_if(under_way_.begin(), under_way_.end(), [&](const Message& message) {
    return message.ticket == head.ticket && message.contents.answered;
  });
  if (found == under_way_.end()) return payload.claim != nullptr ? wire_->discard(payload.claim) : void();
  Message& message = *found;
  const std::span dest = message.contents.answer_data;
  message.contents.answered = false;
  if (head.kind == MessageKind::kRefusal || payload.bytes != dest.size()) {
    if (payload.claim != nullptr) wire_->discard(payload.claim);
    board_.fail({ErrorCode::kPeerLost,
                 fmt::format("PE {} has dropped the team whose memory PE {} reads", message.pe, board_.pe()),
                 message.pe});
  } else if (payload.claim != nullptr) {
    ++message.transfers;
    return track(message, wire_->fetch(payload.claim, dest, message));
  } else {
    copy_bytes(dest.data(), payload.data, std::ssize(dest));
    if (message.contents.answer_value != nullptr) *std::exchange(message.contents.answer_value, nullptr) = head.value;
    message.contents.answer_data = {};
  }
  end_if_over(message);
}

void Outbox::on_broken(int pe) {
  peers_[pe].broken = true;
  for (auto next = under_way_.begin(); next != under_way_.end();) {
    Message& message = *next++;
    if (message.pe != pe || !message.contents.answered) continue;
    give_up_on_answer(message);
    end_if_over(message);
  }
}

}  // namespace symfuse::detail
