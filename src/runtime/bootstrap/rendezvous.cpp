#include "runtime/bootstrap/rendezvous.h"

#include <poll.h>

#include <algorithm>
#include <deque>
#include <ranges>
#include <thread>

#include "base/errors.h"
#include "runtime/bootstrap/admission.h"
#include "runtime/bootstrap/frames.h"
#include "runtime/bootstrap/tcp.h"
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

Hello hello_of(const Identity& identity) {
  Hello hello{.pe = identity.pe, .pes = identity.pes};
  require(identity.token.size() <= hello.token.size(), "the token has {} characters, and the limit is {}",
          identity.token.size(), hello.token.size());
  version().copy(hello.version.data(), hello.version.size() - 1);
  identity.token.copy(hello.token.data(), hello.token.size());
  return hello;
}

Endpoint endpoint_of(const Identity& identity) {
  require(!identity.rendezvous.empty(), "a job of {} PEs needs SYMFUSE_RENDEZVOUS; `symfuse run` sets it",
          identity.pes);
  Endpoint endpoint(identity.rendezvous);
  require(endpoint.is_loopback() || !identity.token.empty(),
          "the rendezvous {} is not on loopback, so it needs SYMFUSE_TOKEN", identity.rendezvous);
  return endpoint;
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
      : Bootstrap(0, identity.pes),
        identity_(identity),
        hello_(hello_of(identity)),
        listener_(endpoint_of(identity).listen(!identity.token.empty())),
        guests_(identity.pes) {}

  void all_gather_bytes(std::span<std::byte> all, std::span<const std::byte> mine) override {
    const Deadline deadline = identity_.deadline();
    std::copy(mine.begin(), mine.end(), all.begin());
    try {
      collect(all, mine.size(), deadline);
    } catch (const Error& error) {
      for (FrameStream& guest : guests_) send_error(guest, error);
      if (listener_ && error.code() != ErrorCode::kInterrupted) tell_latecomers(error);
      throw;
    }
    listener_ = {};
    strangers_.clear();
    for (FrameStream& guest : guests_) guest.send(FrameKind::kData, all, deadline);
  }

 private:
  void collect(std::span<std::byte> all, std::size_t part, const Deadline& deadline) {
    std::vector<int> missing;
    for (int pe = 1; pe < size(); ++pe) missing.push_back(pe);
    for (bool impatient = false; !missing.empty();) {
      if (impatient || deadline.passed()) throw late(missing, identity_);
      await_traffic(deadline, guests_);
      if (listener_) admit_strangers();
      for (int pe = 1; pe < size(); ++pe) {
        if (!guests_[pe].is_open()) continue;
        const std::optional<Frame> frame = guests_[pe].receive(std::max(part, sizeof(ErrorRecord)));
        if (!guests_[pe].is_open()) throw lost(pe);
        if (const auto record = frame ? frame->as<ErrorRecord>(FrameKind::kError) : std::nullopt)
          throw record->to_error();
        if (frame && frame->kind == FrameKind::kImpatient) impatient = true;
        if (!frame || frame->kind != FrameKind::kData) continue;
        if (frame->body.size() != part) throw lost(pe);
        std::copy(frame->body.begin(), frame->body.end(), all.subspan(pe * part).begin());
        std::erase(missing, pe);
      }
      if (listener_) check_none_ended(identity_);
    }
  }

  void tell_latecomers(const Error& error) {
    const auto is_expected = [&](int pe) { return !guests_[pe].is_open() && pe != error.pe(); };
    const Deadline deadline(kTimeToArrive);
    failure_ = error;
    while (std::ranges::any_of(std::views::iota(1, size()), is_expected) && !deadline.passed()) {
      await_traffic(deadline, {});
      admit_strangers();
    }
  }

  void await_traffic(const Deadline& deadline, std::span<const FrameStream> guests) const {
    std::vector<pollfd> sockets = {{listener_.get(), POLLIN, 0}};
    for (const FrameStream& guest : guests) sockets.push_back({guest.socket().get(), POLLIN, 0});
    for (const FrameStream& stranger : strangers_) sockets.push_back({stranger.socket().get(), POLLIN, 0});
    ::poll(sockets.data(), sockets.size(), static_cast<int>(deadline.nap(kLookAround).count()));
  }

  /// Nothing here blocks, so a connection that stays silent holds up nobody.
  void admit_strangers() {
    constexpr std::size_t kMostSilent = 256;
    if (FileDescriptor socket = accept_from(listener_)) strangers_.emplace_back(std::move(socket));
    if (strangers_.size() > kMostSilent) strangers_.pop_front();
    for (FrameStream& stranger : strangers_) {
      const std::optional<Frame> frame = stranger.receive(sizeof(Hello));
      if (!frame) continue;
      FrameStream stream = std::exchange(stranger, {});
      if (const std::optional<Hello> hello = frame->as<Hello>(FrameKind::kHello)) admit(*hello, std::move(stream));
    }
    std::erase_if(strangers_, [](const FrameStream& stranger) { return !stranger.is_open(); });
  }

  void admit(const Hello& hello, FrameStream stream) {
    const auto refuse = [&](std::string_view reason) {
      send_error(stream, {ErrorCode::kInvalidArgument,
                          fmt::format("init: the job at {} turned this PE away: {}", identity_.rendezvous, reason)});
    };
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
  FileDescriptor listener_;
  std::vector<FrameStream> guests_;  ///< By PE.
  std::deque<FrameStream> strangers_;
  std::optional<Error> failure_;
};

class Guest final : public Bootstrap {
 public:
  explicit Guest(const Identity& identity) : Bootstrap(identity.pe, identity.pes), identity_(identity) {
    const Hello hello = hello_of(identity);
    const Endpoint endpoint = endpoint_of(identity);
    const Deadline deadline = identity.deadline();
    for (auto pause = 1ms;; pause = std::min(2 * pause, 50ms)) {
      host_ = FrameStream(endpoint.connect(deadline));
      if (host_.is_open()) break;
      check_none_ended(identity);
      if (deadline.passed()) throw late({0}, identity);
      std::this_thread::sleep_for(pause);
    }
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
  /// Returns false at the deadline.
  bool receive(std::span<std::byte> all, const Deadline& deadline) {
    std::optional<Frame> frame;
    while (!frame && host_.is_open()) {
      if (await(host_.socket(), POLLIN, deadline.within(kLookAround))) {
        frame = host_.receive(std::max(all.size(), sizeof(ErrorRecord)));
        continue;
      }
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
