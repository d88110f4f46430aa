#include "runtime/bootstrap/frames.h"

#include <poll.h>

#include "runtime/sockets/tcp.h"

namespace symfuse::detail {
namespace {

struct Prefix {
  FrameKind kind = FrameKind::kHello;
  std::uint32_t length = 0;
};

}  // namespace

std::optional<Frame> FrameReader::next(FunctionRef<std::size_t(std::span<std::byte>)> read, std::size_t longest) {
  for (;;) {
    const std::size_t have = pending_.size();
    std::size_t wanted = sizeof(Prefix);
    if (have >= sizeof(Prefix)) {
      Prefix prefix{};
      std::memcpy(static_cast<void*>(&prefix), pending_.data(), sizeof prefix);
      has_failed_ = prefix.kind < FrameKind::kHello || prefix.kind > FrameKind::kError || prefix.length > longest;
      if (has_failed_) return std::nullopt;
      wanted += prefix.length;
      if (have == wanted) {
        pending_.erase(pending_.begin(), pending_.begin() + sizeof prefix);
        return Frame{prefix.kind, std::exchange(pending_, {})};
      }
    }
    pending_.resize(wanted);
    pending_.resize(have + read(std::span(pending_).subspan(have)));
    if (pending_.size() == have) return std::nullopt;
  }
}

void FrameStream::send(FrameKind kind, std::span<const std::byte> body, const Deadline& deadline) {
  if (!is_open()) return;
  const Prefix prefix{kind, static_cast<std::uint32_t>(body.size())};
  stream_.write(std::as_bytes(std::span(&prefix, 1)));
  stream_.write(body);
  while (stream_.flush() == TlsStream::Flushed::kBlocked && await(socket(), POLLOUT, deadline)) continue;
}

std::optional<Frame> FrameStream::receive(std::size_t longest) {
  std::optional<Frame> frame = reader_.next([&](std::span<std::byte> room) { return stream_.read(room); }, longest);
  if (reader_.has_failed() || !is_open()) stream_ = {};
  return frame;
}

}  // namespace symfuse::detail
