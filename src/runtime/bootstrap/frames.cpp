#include "runtime/bootstrap/frames.h"

#include <cerrno>

#include "runtime/bootstrap/tcp.h"

namespace symfuse::detail {
namespace {

struct Prefix {
  FrameKind kind = FrameKind::kHello;
  std::uint32_t length = 0;
};

}  // namespace

void FrameStream::send(FrameKind kind, std::span<const std::byte> body, const Deadline& deadline) {
  const Prefix prefix{kind, static_cast<std::uint32_t>(body.size())};
  if (is_open() && send_all(socket_, std::as_bytes(std::span(&prefix, 1)), deadline)) send_all(socket_, body, deadline);
}

std::optional<Frame> FrameStream::receive(std::size_t longest) {
  while (is_open()) {
    const std::size_t have = pending_.size();
    std::size_t wanted = sizeof(Prefix);
    if (have >= sizeof(Prefix)) {
      Prefix prefix{};
      std::memcpy(static_cast<void*>(&prefix), pending_.data(), sizeof prefix);
      if (prefix.kind < FrameKind::kHello || prefix.kind > FrameKind::kError || prefix.length > longest) break;
      wanted += prefix.length;
      if (have == wanted) {
        pending_.erase(pending_.begin(), pending_.begin() + sizeof prefix);
        return Frame{prefix.kind, std::exchange(pending_, {})};
      }
    }
    pending_.resize(wanted);
    const ssize_t got = ::recv(socket_.get(), pending_.data() + have, wanted - have, 0);
    const bool again = got < 0 && (errno == EAGAIN || errno == EINTR);
    pending_.resize(have + (got > 0 ? got : 0));
    if (again) return std::nullopt;
    if (got <= 0) break;
  }
  socket_ = {};
  return std::nullopt;
}

}  // namespace symfuse::detail
