#include "runtime/bootstrap/rendezvous.h"

#include <poll.h>

#include <algorithm>
#include <ranges>
#include <thread>

#include "base/errors.h"
#include "runtime/bootstrap/frames.h"
#include "runtime/bootstrap/url.h"
#include "runtime/sockets/door.h"
#include "symfuse/info.h"

namespace symfuse::detail {
namespace {

using namespace std::chrono_literals;

/// How long a last word may take: an error on its way out, or PE 0's answer to an impatient PE.
constexpr Seconds kGrace = 1s;

/// How long PE 0 stays for those that have yet to arrive at a rendezvous that has failed. They would blame its absence.
constexpr Seconds kTimeToArrive = 500ms;

/// How often a PE that waits for the others to join looks whether one has ended.
constexpr auto kLookAround = 100ms;

/// A busy PE 0 drops callers that it has not heard from yet. One that hangs up this often is no PE 0 of this release.
constexpr int kMostHangUps = 20;

constexpr const char* kTlsIdentity = "symfuse rendezvous";

Hello hello_of(const Identity& identity) {
  Hello hello{.pe = identity.pe, .pes = identity.pes};
  version().copy(hello.version.data(), hello.version.size() - 1);
  return hello;
}

/// Whether the PE's number is free is for the caller to see.
std::optional<std::string> reason_to_refuse(const Hello& hello, const Hello& own) {
  if (hello.version != own.version) return fmt::format("the job runs symfuse {}", own.version.data());
  if (hello.pe == 0) return "the number 0 is taken";
  if (hello.pe < 0 || hello.pe >= hello.pes)
    return fmt::format("PE {} is out of range in a job of {}", hello.pe, hello.pes);
  return std::nullopt;
}

ResolvedUrl url_of(const Identity& identity) {
  require(!identity.rendezvous.empty(), "a job of {} PEs needs SYMFUSE_RENDEZVOUS; `symfuse run` sets it",
          identity.pes);
  ResolvedUrl url(identity.rendezvous);
  require(url.is_loopback() || !identity.token.empty(),
          "the rendezvous {} is not on loopback, so it needs SYMFUSE_TOKEN; {}", identity.rendezvous, kHowToMakeAToken);
  return url;
}

Medium medium_at(const Endpoint& rendezvous) { return {Medium::Exposure::kEncrypted, {rendezvous.address.text()}}; }

Tls tls_of(const Identity& identity) {
  return Tls(identity.token.empty() ? Secret{} : Secret{key_of_token(identity.token), /*is_public=*/false});
}

Error turned_away(const Identity& identity, std::string_view reason) {
  return {ErrorCode::kInvalidArgument,
          fmt::format("init: the job at {} turned this PE away: {}", identity.rendezvous, reason)};
}

Error lost(int pe) { return {ErrorCode::kPeerLost, fmt::format("init: PE {} left during the rendezvous", pe), pe}; }

Error late(const std::vector<int>& pes, const Identity& identity) {
  return {ErrorCode::kTimeout, fmt::format("init: timed out waiting for {} at {}", name_pes(pes), identity.rendezvous),
          pes.front()};
}

/// Only until all have joined: later a PE may end because its work is done.
void check_none_ended(const Identity& identity) {
  const std::optional<int> pe = identity.run ? identity.run->first_to_end(identity.pes) : std::nullopt;
  if (pe) throw Error(ErrorCode::kPeerLost, fmt::format("init: PE {} ended before it had joined", *pe), pe);
}

void send_error(FrameStream& stream, const Error& error) {
  const ErrorRecord record(error);
  stream.send(FrameKind::kError, std::as_bytes(std::span(&record, 1)), Deadline(kGrace));
}

class Host final : public Bootstrap {
 public:
  explicit Host(const Identity& identity)
      : Bootstrap(0, identity.pes), identity_(identity), hello_(hello_of(identity)), guests_(identity.pes) {
    FileDescriptor listener = url_of(identity).listen(!identity.token.empty());
    door_.emplace(std::move(listener), tls_of(identity), identity.pes);
    medium = medium_at(door_->endpoint());
  }

  void all_gather_bytes(std::span<std::byte> all, std::span<const std::byte> mine) override {
    const Deadline deadline = identity_.deadline();
    std::copy(mine.begin(), mine.end(), all.begin());
    try {
      collect(all, mine.size(), deadline);
    } catch (const Error& error) {
      for (FrameStream& guest : guests_) send_error(guest, error);
      if (door_ && error.code() != ErrorCode::kInterrupted) tell_latecomers(error);
      throw;
    }
    door_.reset();
    newcomers_.clear();
    for (FrameStream& guest : guests_) guest.send(FrameKind::kData, all, deadline);
  }

 private:
  void collect(std::span<std::byte> all, std::size_t part, const Deadline& deadline) {
    std::vector<int> missing;
    for (int pe = 1; pe < size(); ++pe) missing.push_back(pe);
    for (bool impatient = false;; await_traffic(deadline, guests_)) {
      if (door_) admit_newcomers();
      for (int pe = 1; pe < size(); ++pe) {
        if (!guests_[pe].is_open()) continue;
        while (const std::optional<Frame> frame = guests_[pe].receive(std::max(part, sizeof(ErrorRecord)))) {
          if (const auto record = frame->as<ErrorRecord>(FrameKind::kError)) throw record->to_error();
          impatient |= frame->kind == FrameKind::kImpatient;
          if (frame->kind != FrameKind::kData) continue;
          if (frame->body.size() != part) throw lost(pe);
          std::copy(frame->body.begin(), frame->body.end(), all.subspan(pe * part).begin());
          std::erase(missing, pe);
        }
        if (!guests_[pe].is_open()) throw lost(pe);
      }
      if (door_) check_none_ended(identity_);
      if (missing.empty()) return;
      if (impatient || deadline.passed()) throw late(missing, identity_);
    }
  }

  void tell_latecomers(const Error& error) {
    const auto is_expected = [&](int pe) { return !guests_[pe].is_open() && pe != error.pe(); };
    const Deadline deadline(kTimeToArrive);
    failure_ = error;
    while (std::ranges::any_of(std::views::iota(1, size()), is_expected) && !deadline.passed()) {
      await_traffic(deadline, {});
      admit_newcomers();
    }
  }

  void await_traffic(const Deadline& deadline, std::span<const FrameStream> guests) const {
    std::vector<pollfd> sockets;
    if (door_) door_->list_sockets(sockets);
    for (const FrameStream& guest : guests) sockets.push_back({guest.socket().get(), POLLIN, 0});
    for (const FrameStream& newcomer : newcomers_) sockets.push_back({newcomer.socket().get(), POLLIN, 0});
    ::poll(sockets.data(), sockets.size(), static_cast<int>(deadline.nap(kLookAround).count()));
  }

  void admit_newcomers() {
    for (TlsStream& stream : door_.value().let_in()) {
      if (stream.identity() == kTlsIdentity) newcomers_.emplace_back(std::move(stream));
    }
    for (FrameStream& newcomer : newcomers_) {
      const std::optional<Frame> frame = newcomer.receive(sizeof(Hello));
      if (!frame) continue;
      FrameStream stream = std::exchange(newcomer, {});
      if (const std::optional<Hello> hello = frame->as<Hello>(FrameKind::kHello)) admit(*hello, std::move(stream));
    }
    std::erase_if(newcomers_, [](const FrameStream& newcomer) { return !newcomer.is_open(); });
  }

  void admit(const Hello& hello, FrameStream stream) {
    const auto refuse = [&](std::string_view reason) { send_error(stream, turned_away(identity_, reason)); };
    if (const std::optional<std::string> reason = reason_to_refuse(hello, hello_)) return refuse(*reason);
    if (failure_) {
      send_error(stream, *failure_);
      if (hello.pe < size()) guests_[hello.pe] = std::move(stream);
      return;
    }
    if (hello.pes != size()) {
      const Error error(
          ErrorCode::kMismatch,
          fmt::format("init: PEs disagree: PE 0 expects {} PEs, and PE {} expects {}", size(), hello.pe, hello.pes),
          hello.pe);
      send_error(stream, error);
      throw Error(error);
    }
    if (guests_[hello.pe].is_open()) return refuse(fmt::format("the number {} is taken", hello.pe));
    guests_[hello.pe] = std::move(stream);
  }

  const Identity identity_;
  const Hello hello_;
  std::optional<Door> door_;            ///< Until all have joined.
  std::vector<FrameStream> guests_;     ///< By PE.
  std::vector<FrameStream> newcomers_;  ///< They have the secret, and have yet to say who they are.
  std::optional<Error> failure_;
};

class Guest final : public Bootstrap {
 public:
  explicit Guest(const Identity& identity) : Bootstrap(identity.pe, identity.pes), identity_(identity) {
    const Hello hello = hello_of(identity);
    const Deadline deadline = identity.deadline();
    host_ = FrameStream(call_host(deadline));
    medium = medium_at(remote_end(host_.socket()));
    host_.send(FrameKind::kHello, std::as_bytes(std::span(&hello, 1)), deadline);
  }

  void all_gather_bytes(std::span<std::byte> all, std::span<const std::byte> mine) override {
    const Deadline deadline = identity_.deadline();
    host_.send(FrameKind::kData, mine, deadline);
    if (receive(all, deadline)) return;
    host_.send(FrameKind::kImpatient, {}, Deadline(kGrace));
    if (!receive(all, Deadline(kGrace))) throw late({0}, identity_);
  }

 private:
  TlsStream call_host(const Deadline& deadline) const {
    const ResolvedUrl url = url_of(identity_);
    const Tls tls = tls_of(identity_);
    int hang_ups = 0;
    for (auto pause = 1ms;; pause = std::min(2 * pause, 50ms)) {
      FileDescriptor socket = url.connect(deadline);
      const bool is_listening = static_cast<bool>(socket);
      if (is_listening) {
        if (TlsStream stream = tls.call(std::move(socket), kTlsIdentity); shake_hands(stream, deadline)) return stream;
        ++hang_ups;
      }
      check_none_ended(identity_);
      if (hang_ups == kMostHangUps || (hang_ups > 0 && !is_listening)) throw lost(0);
      if (deadline.passed()) throw late({0}, identity_);
      std::this_thread::sleep_for(pause);
    }
  }

  /// Returns false if PE 0 has hung up.
  bool shake_hands(TlsStream& stream, const Deadline& deadline) const {
    while (stream.shake_hands() == TlsStream::Status::kShakingHands) {
      if (await(stream.socket(), POLLIN, deadline.within(kLookAround))) continue;
      check_none_ended(identity_);
      if (deadline.passed()) throw late({0}, identity_);
    }
    if (stream.status() == TlsStream::Status::kOtherUser)
      throw turned_away(identity_, "it is another user's, which needs the same SYMFUSE_TOKEN on both");
    if (stream.status() == TlsStream::Status::kInvalid)
      throw turned_away(identity_, identity_.token.empty() ? "it has no SYMFUSE_TOKEN" : "its SYMFUSE_TOKEN differs");
    return stream.is_open();
  }

  /// Returns false at the deadline.
  bool receive(std::span<std::byte> all, const Deadline& deadline) {
    std::optional<Frame> frame;
    while (!(frame = host_.receive(std::max(all.size(), sizeof(ErrorRecord)))) && host_.is_open()) {
      if (await(host_.socket(), POLLIN, deadline.within(kLookAround))) continue;
      look_around();
      if (deadline.passed()) return false;
    }
    if (!frame) look_around();
    if (!frame) throw lost(0);
    if (const std::optional<ErrorRecord> record = frame->as<ErrorRecord>(FrameKind::kError)) throw record->to_error();
    if (frame->kind != FrameKind::kData || frame->body.size() != all.size()) throw lost(0);
    std::copy(frame->body.begin(), frame->body.end(), all.begin());
    all_have_joined_ = true;
    return true;
  }

  /// PE 0 may have another launcher, which knows nothing of this one's PEs.
  void look_around() {
    try {
      if (!all_have_joined_) check_none_ended(identity_);
    } catch (const Error& error) {
      send_error(host_, error);
      throw;
    }
  }

  const Identity identity_;
  FrameStream host_;
  bool all_have_joined_ = false;
};

}  // namespace

std::unique_ptr<Bootstrap> host_rendezvous(const Identity& identity) { return std::make_unique<Host>(identity); }
std::unique_ptr<Bootstrap> join_rendezvous(const Identity& identity) { return std::make_unique<Guest>(identity); }

}  // namespace symfuse::detail
