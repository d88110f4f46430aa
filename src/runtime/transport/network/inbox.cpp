#include "runtime/transport/network/inbox.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/copy.h"
#include "base/errors.h"

namespace symfuse::detail {

void Inbox::expose(std::uint64_t id, const std::shared_ptr<std::byte>& memory, int64_t size) {
  if (!exposed_.contains(id)) std::erase_if(exposed_, [](const auto& entry) { return entry.second.memory.expired(); });
  exposed_[id] = {memory, size};
}

std::shared_ptr<std::byte> Inbox::find(Place place, int64_t bytes) const {
  const auto found = exposed_.find(place.segment);
  if (found == exposed_.end() || place.offset < 0 || bytes < 0 || bytes > found->second.size - place.offset) return {};
  const std::shared_ptr<std::byte> memory = found->second.memory.lock();
  return memory ? std::shared_ptr<std::byte>(memory, memory.get() + place.offset) : nullptr;
}

void Inbox::on_message(Wire::Bytes header, const Wire::Payload& payload) noexcept {
  MessageHead head{.source = -1};
  if (header.size() == sizeof head) std::memcpy(&head, header.data(), sizeof head);
  if (head.source >= 0 && head.source < board_.pes()) {
    if (head.kind <= MessageKind::kGoodbye) return on_request(head, payload);
    if (head.kind <= MessageKind::kRefusal) return outbox_.on_answer(head, payload);
    on_notice(head, payload);
  }
  if (payload.claim != nullptr) wire_->discard(payload.claim);
}

void Inbox::on_notice(const MessageHead& head, const Wire::Payload& payload) {
  const auto read = [&](auto& value) {
    if (payload.data == nullptr || payload.bytes != sizeof value) return false;
    std::memcpy(static_cast<void*>(&value), payload.data, sizeof value);
    return true;
  };
  if (head.kind == MessageKind::kObituary && head.value < sources_.size()) on_obituary(static_cast<int>(head.value));
  if (ErrorRecord record; head.kind == MessageKind::kFailure && read(record)) board_.fail(record.to_error());
  if (PeSet awaited; head.kind == MessageKind::kAwaited && read(awaited)) board_.note_waits(head.source, awaited);
  // In a job that has failed, waits end without their cause. The word of the failure is the answer.
  if (head.kind == MessageKind::kWhomDoYouAwait && !board_.failed()) {
    const PeSet awaited = board_.waits_of(board_.pe()).awaited();
    outbox_.answer(head.source, {.kind = MessageKind::kAwaited}, std::as_bytes(std::span(&awaited, 1)));
  }
}

void Inbox::on_broken(int pe) noexcept {
  board_.note_absence(pe, Presence::kUnreachable);
  outbox_.on_broken(pe);
}

/// A lost write to a PE that lives on could be a wrong result, so this does not wait for someone to miss the PE.
void Inbox::on_tampered(int pe) noexcept {
  board_.fail({ErrorCode::kPeerLost,
               fmt::format("bytes between PE {} and PE {} were changed or replayed on their way", pe, board_.pe()),
               pe});
}

void Inbox::on_obituary(int pe) {
  if (board_.hosts().is_neighbour(pe)) return;
  board_.note_absence(pe, Presence::kDied);
  outbox_.on_broken(pe);
}

void Inbox::on_request(const MessageHead& head, const Wire::Payload& payload) {
  Source& source = sources_[head.source];
  if (spare_.empty()) spare_.emplace_back();
  Request& request = spare_.front();
  const auto before = std::find_if(source.open.rbegin(), source.open.rend(),
                                   [&](const Request& other) { return other.head.number < head.number; });
  source.open.splice(before.base(), spare_, spare_.begin());
  request.inbox = this;
  request.state = Request::State::kHeld;
  request.head = head;
  request.payload = payload;
  if (head.fenced <= source.complete) {
    start(request);
  } else if (payload.claim == nullptr) {
    request.copy.assign(payload.data, payload.data + payload.bytes);
    request.payload.data = request.copy.data();
  }
  advance(source);
}

/// Completes requests in order, as far as their data has landed, and starts those that a fence held behind them.
void Inbox::advance(Source& source) {
  if (wire_ == nullptr || std::exchange(source.advancing, true)) return;
  for (auto next = source.open.begin(); next != source.open.end() && next->head.fenced <= source.complete;) {
    const auto request = next++;
    if (request->state == Request::State::kHeld) start(*request);
    if (request->state != Request::State::kLanded || request->head.number != source.complete) continue;
    finish(request->head);
    ++source.complete;
    spare_.splice(spare_.begin(), source.open, request);
  }
  source.advancing = false;
}

void Inbox::start(Request& request) {
  const Wire::Payload& payload = request.payload;
  const auto bytes = static_cast<int64_t>(payload.bytes);
  request.state = Request::State::kArriving;
  request.dest = bytes > 0 ? find(request.head.data, bytes) : nullptr;
  Wire::Outcome outcome = Wire::Outcome::kDone;
  if (payload.claim == nullptr) {
    if (request.dest) copy_bytes(request.dest.get(), payload.data, bytes);
  } else if (request.dest) {
    outcome = wire_->fetch(payload.claim, {request.dest.get(), payload.bytes}, request);
  } else {
    wire_->discard(payload.claim);
  }
  if (outcome != Wire::Outcome::kUnderWay) request.on_ended(outcome == Wire::Outcome::kDone);
}

void Inbox::Request::on_ended(bool done) noexcept {
  dest.reset();
  if (!done) return;  // The sender is gone. What it sent later stays held, so no signal promises this data.
  state = State::kLanded;
  inbox->advance(inbox->sources_[head.source]);
}

/// All of a request but its data.
void Inbox::finish(const MessageHead& head) {
  MessageHead answer{.kind = MessageKind::kAnswer, .ticket = head.ticket};
  if (head.kind == MessageKind::kRead) {
    const std::shared_ptr<std::byte> data = find(head.data, static_cast<int64_t>(head.value));
    if (data) return outbox_.answer(head.source, answer, {data.get(), head.value}, data);
    answer.kind = MessageKind::kRefusal;
  } else if (head.kind == MessageKind::kGoodbye) {
    board_.note_absence(head.source, static_cast<Presence>(head.value));
  } else if (head.atomic.width != 0) {
    const std::shared_ptr<std::byte> word = find(head.word, head.atomic.width);
    if (word) answer.value = apply_atomic(word.get(), head.atomic);
    if (!word) answer.kind = MessageKind::kRefusal;
  }
  if (head.ticket != 0) outbox_.answer(head.source, answer);
}

}  // namespace symfuse::detail
