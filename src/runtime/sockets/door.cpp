#include "runtime/sockets/door.h"

#include <algorithm>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

constexpr int64_t kMostStrangers = 256;

/// So few that a flood of connections cannot push one out before it has been heard.
constexpr int kAcceptedAtOnce = 32;

}  // namespace

Door::Door(FileDescriptor listener, Tls tls, int64_t expected)
    : listener_(std::move(listener)), tls_(std::move(tls)), expected_(expected) {}

void Door::list_sockets(std::vector<pollfd>& sockets) const {
  sockets.push_back({listener_.get(), POLLIN, 0});
  for (const TlsStream& stream : waiting_) sockets.push_back({stream.socket().get(), POLLIN, 0});
}

std::vector<TlsStream> Door::let_in() {
  accept_some();
  std::vector<TlsStream> entered;
  for (TlsStream& stream : waiting_) {
    if (stream.shake_hands() == TlsStream::Status::kOpen) entered.push_back(std::move(stream));
  }
  std::erase_if(waiting_, [](const TlsStream& stream) { return stream.status() != TlsStream::Status::kShakingHands; });
  return entered;
}

void Door::accept_some() {
  for (int accepted = 0; accepted < kAcceptedAtOnce; ++accepted) {
    auto [socket, error] = accept_from(listener_);
    const bool lacks_descriptors = error == EMFILE || error == ENFILE;
    if (!socket && !lacks_descriptors) return;
    if (lacks_descriptors && accepted > 0) return;  // The newcomers are heard first.
    if (lacks_descriptors || std::ssize(waiting_) >= expected_ + kMostStrangers) {
      const auto stranger = std::ranges::find(waiting_, false, &TlsStream::has_answered);
      if (stranger == waiting_.end() && std::ssize(waiting_) <= expected_) fail_system("accept a connection", error);
      waiting_.erase(stranger < waiting_.end() - accepted ? stranger : waiting_.begin());
    }
    if (socket) waiting_.push_back(tls_.answer(std::move(socket)));
  }
}

}  // namespace symfuse::detail
