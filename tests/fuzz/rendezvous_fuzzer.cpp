// Feeds a listening PE what a stranger might send, the parser of frames what a member might, in arbitrary pieces, and
// the parser of addresses any text.

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>

#include "runtime/bootstrap/frames.h"
#include "runtime/bootstrap/url.h"
#include "runtime/error_record.h"

namespace symfuse::detail {
namespace {

void expect(bool condition) {
  if (!condition) std::abort();
}

void examine(const Frame& frame) {
  expect(frame.kind >= FrameKind::kHello && frame.kind <= FrameKind::kError &&
         frame.body.size() <= sizeof(ErrorRecord));
  if (const std::optional<ErrorRecord> record = frame.as<ErrorRecord>(FrameKind::kError)) {
    expect(std::string_view(record->to_error().what()).size() <= sizeof record->message);
  }
}

/// Returns how many frames `bytes` hold, when they arrive `piece` at a time.
int parse_stream(std::span<const std::byte> bytes, std::size_t piece) {
  FrameReader reader;
  int frames = 0;
  for (std::size_t sent = 0; sent < bytes.size() && !reader.has_failed(); sent += piece) {
    std::span arrived = bytes.subspan(sent, std::min(piece, bytes.size() - sent));
    const auto read = [&](std::span<std::byte> room) {
      const std::size_t count = std::min(room.size(), arrived.size());
      std::ranges::copy(std::exchange(arrived, arrived.subspan(count)).first(count), room.begin());
      return count;
    };
    for (; const std::optional<Frame> frame = reader.next(read, sizeof(ErrorRecord)); ++frames) examine(*frame);
  }
  return frames;
}

/// `bytes` overwrite a copy of a member's first message, from `kept` / 255 of its length on.
void call_without_the_key(std::span<const std::byte> bytes, std::size_t kept) {
  const auto socket_pair = [] {
    std::array<int, 2> ends{};
    expect(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
    return std::pair{FileDescriptor(ends[0]), FileDescriptor(ends[1])};
  };
  static const Tls member({random_key(), false});
  static const std::vector<std::byte> hello = [&] {
    auto [caller, callee] = socket_pair();
    member.call(std::move(caller), "a member").shake_hands();
    std::vector<std::byte> message(4096);
    message.resize(::recv(callee.get(), message.data(), message.size(), 0));
    return message;
  }();
  std::vector<std::byte> sent = hello;
  const std::size_t first = hello.size() * kept / 255;
  sent.resize(std::max(sent.size(), first + bytes.size()));
  std::ranges::copy(bytes, sent.data() + first);

  auto [stranger, callee] = socket_pair();
  expect(send_all(stranger, sent, Deadline(Seconds(1))));
  expect(member.answer(std::move(callee)).shake_hands() != TlsStream::Status::kOpen);
}

/// The same bytes as the body of a well-formed frame, which mutation alone would seldom make.
void parse_as_body(FrameKind kind, std::size_t size, std::span<const std::byte> bytes) {
  Frame frame{kind, {bytes.begin(), bytes.end()}};
  frame.body.resize(size);
  examine(frame);
}

void parse_url(const std::string& text) {
  try {
    const Url url(text);
    expect(url.port >= 1 && url.port <= 65535 && text.find(url.host) != std::string::npos);
  } catch (const Error& error) {
    expect(error.code() == ErrorCode::kInvalidArgument);
  }
}

}  // namespace
}  // namespace symfuse::detail

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace symfuse::detail;
  if (size == 0) return 0;
  const std::span bytes = std::as_bytes(std::span(data + 1, size - 1));
  expect(parse_stream(bytes, 1 + data[0] + size / 32) == parse_stream(bytes, size));
  call_without_the_key(bytes, data[0]);
  parse_as_body(FrameKind::kError, sizeof(ErrorRecord), bytes);
  parse_url(std::string(data + 1, data + size));
  return 0;
}
