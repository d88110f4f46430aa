#include "runtime/mailbox.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/error_record.h"

namespace symfuse::detail {
namespace {

/// What a slot holds in the largest teams: a KiB with its head.
constexpr int64_t kShortPayload = 1008;
static_assert(sizeof(ErrorRecord) <= kShortPayload);

}  // namespace

int64_t Mailbox::longest_payload(int64_t members, bool has_network) {
  return std::max(kShortPayload, (has_network ? 32 : 16) * kKiB / std::max<int64_t>(members - 1, 1));
}

int64_t Mailbox::bytes_for(int64_t members, bool has_network) {
  return members * inbox_bytes(longest_payload(members, has_network));
}

Mailbox::Mailbox(Transport& transport, std::unique_ptr<Segment> segment, std::span<const int> pes, int rank,
                 bool has_network)
    : transport_(transport),
      segment_(std::move(segment)),
      pes_(pes),
      rank_(rank),
      longest_payload_(longest_payload(std::ssize(pes), has_network)),
      consumed_(pes.size()) {}

Address Mailbox::address_of(const void* local) const {
  return {segment_.get(), static_cast<const std::byte*>(local) - segment_->local()};
}

inline std::span<const std::byte> Mailbox::post_to_self(std::uint64_t tag, std::span<const std::byte> payload) {
  ++sequence_;
  Slot& mine = slot(rank_);
  mine.tag = tag;
  std::copy(payload.begin(), payload.end(), reinterpret_cast<std::byte*>(&mine + 1));
  mine.sequence = sequence_;
  return {reinterpret_cast<const std::byte*>(&mine.tag), sizeof tag + payload.size()};
}

/// A long message may wait for its peer, so it is only begun. A slot stays as it is until that peer has answered.
inline void Mailbox::post(std::size_t rank, std::span<const std::byte> message) {
  const Slot& mine = slot(rank_);
  const auto put =
      message.size() <= sizeof mine.tag + kShortPayload ? &Transport::put_signal : &Transport::start_put_signal;
  (transport_.*put)(pes_[rank], address_of(&mine.tag), message, address_of(&mine.sequence), sequence_, SignalOp::kSet);
}

void Mailbox::broadcast(std::uint64_t tag, std::span<const std::byte> payload) {
  const std::span message = post_to_self(tag, payload);
  for (std::size_t step = 1; step < pes_.size(); ++step) post((rank_ + step) % pes_.size(), message);
}

void Mailbox::scatter(std::uint64_t tag, std::span<const std::byte> payload, PartFor part) {
  const auto payload_for = [&](std::size_t rank) {
    const Range range = part(static_cast<int>(rank));
    return payload.subspan(range.first, range.count);
  };
  post_to_self(tag, payload_for(rank_));
  scattered_.resize((pes_.size() - 1) * (sizeof tag + longest_payload_));
  std::byte* end = scattered_.data();
  for (std::size_t step = 1; step < pes_.size(); ++step) {
    const std::size_t rank = (rank_ + step) % pes_.size();
    const std::span own = payload_for(rank);
    std::byte* const start = end;
    std::memcpy(start, &tag, sizeof tag);
    end = std::copy(own.begin(), own.end(), start + sizeof tag);
    post(rank, {start, end});
  }
}

void Mailbox::signal(Channel channel, int rank) {
  transport_.signal(pes_[rank], own_counter(channel), 1, SignalOp::kAdd);
}

void Mailbox::send_and_signal(Channel channel, int rank, Address dest, std::span<const std::byte> source) {
  transport_.start_put_signal(pes_[rank], dest, source, own_counter(channel), 1, SignalOp::kAdd);
}

void Mailbox::drop_own_signals() {
  for (int index = 0; index < kChannels; ++index) consumed_[rank_][index] = load_flag(&counter(rank_, index));
}

int64_t Mailbox::pending(Channel channel, int rank) const {
  const auto index = static_cast<int>(channel);
  return static_cast<int64_t>(load_flag(&counter(rank, index)) - consumed_[rank][index]);
}

}  // namespace symfuse::detail
