#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/deadline.h"
#include "base/file_descriptor.h"

namespace symfuse::detail {

enum class FrameKind : std::uint32_t {
  kHello = 0x46594d53,  ///< To PE 0: a `Hello`. The odd values make a stranger's bytes unlikely to pass for a frame.
  kData,                ///< To PE 0: one PE's part of an all-gather. From it: all parts.
  kImpatient,           ///< To PE 0: this PE's deadline has passed, and it asks who is missing.
  kError,               ///< Either way: an `ErrorRecord`.
};

struct Hello {
  std::array<char, 32> version{};
  std::int32_t pe = 0;
  std::int32_t pes = 0;
  std::array<char, 1024> token{};
};

struct Frame {
  FrameKind kind;
  std::vector<std::byte> body;

  /// The body as a `T`, if the kind and the size are right.
  template <class T>
  std::optional<T> as(FrameKind expected) const {
    if (kind != expected || body.size() != sizeof(T)) return std::nullopt;
    T value;
    std::memcpy(static_cast<void*>(&value), body.data(), sizeof value);
    return value;
  }
};

/// A non-blocking socket that carries frames: a kind and a length, 32 bits each, and then the body.
class FrameStream {
 public:
  FrameStream() = default;
  explicit FrameStream(FileDescriptor socket) : socket_(std::move(socket)) {}

  const FileDescriptor& socket() const { return socket_; }

  /// False once the peer has hung up or sent something that is no frame.
  bool is_open() const { return static_cast<bool>(socket_); }

  /// A failure shows at the next `receive`, which may still find the peer's last words.
  void send(FrameKind kind, std::span<const std::byte> body, const Deadline& deadline);

  /// Reads what has arrived, and returns a frame once it is whole. One longer than `longest` closes the stream.
  std::optional<Frame> receive(std::size_t longest);

 private:
  FileDescriptor socket_;
  std::vector<std::byte> pending_;
};

}  // namespace symfuse::detail
