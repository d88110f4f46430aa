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
#include "base/function_ref.h"
#include "runtime/sockets/tls.h"

namespace symfuse::detail {

enum class FrameKind : std::uint32_t {
  kHello = 1,  ///< To PE 0: a `Hello`.
  kData,       ///< To PE 0: one PE's part of an all-gather. From it: all parts.
  kImpatient,  ///< To PE 0: this PE's deadline has passed, and it asks who is missing.
  kError,      ///< Either way: an `ErrorRecord`.
};

struct Hello {
  std::array<char, 32> version{};
  std::int32_t pe = 0;
  std::int32_t pes = 0;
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

/// Puts frames together from bytes that arrive in pieces. A frame is a kind and a length, 32 bits each, and the body.
class FrameReader {
 public:
  /// Returns a frame once it is whole. `read` fills some of its argument, and returns how much.
  std::optional<Frame> next(FunctionRef<std::size_t(std::span<std::byte>)> read, std::size_t longest);

  /// Whether it has met something that is no frame, or one longer than `longest`.
  bool has_failed() const { return has_failed_; }

 private:
  std::vector<std::byte> pending_;
  bool has_failed_ = false;
};

class FrameStream {
 public:
  FrameStream() = default;
  explicit FrameStream(TlsStream stream) : stream_(std::move(stream)) {}

  const FileDescriptor& socket() const { return stream_.socket(); }

  /// False once the peer has hung up or sent something that is no frame.
  bool is_open() const { return stream_.is_open(); }

  /// A failure shows at the next `receive`, which may still find the peer's last words.
  void send(FrameKind kind, std::span<const std::byte> body, const Deadline& deadline);

  /// The socket is worth waiting for only after this has returned nothing.
  std::optional<Frame> receive(std::size_t longest);

 private:
  TlsStream stream_;
  FrameReader reader_;
};

}  // namespace symfuse::detail
