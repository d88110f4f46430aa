#pragma once

#include <cstdint>

#include "runtime/transport/atomics.h"
#include "runtime/transport/segment.h"

namespace symfuse::detail {

/// An `Address` as it travels.
struct Place {
  Place() = default;
  explicit Place(Address address) : segment(address.segment->id()), offset(address.offset) {}

  std::uint64_t segment = 0;
  int64_t offset = 0;
};

enum class MessageKind : std::int32_t {
  // Requests. Each PE numbers those that it sends to another.
  kWrite,    ///< Writes the data, if any, and then applies the atomic, if any.
  kRead,     ///< Asks for `value` bytes.
  kGoodbye,  ///< `value` is a `Presence`.
  // Notices, which wait for nothing.
  kAnswer,    ///< To the request with this `ticket`: the data read, or the atomic's old `value`.
  kRefusal,   ///< The request with this `ticket` named memory that is gone.
  kFailure,   ///< The data is an `ErrorRecord`.
  kObituary,  ///< The process of PE `value` has ended.
  kWhomDoYouAwait,
  kAwaited,  ///< The answer to that: the data is a `PeSet`.
};

/// Opens every message. The PEs of a job have one release and byte order.
struct MessageHead {
  MessageKind kind = MessageKind::kWrite;
  std::int32_t source = 0;
  std::uint64_t number = 0;
  /// The data is held until the requests with numbers below this, those before the latest fence, are complete. The
  /// rest of a request waits for all before it.
  std::uint64_t fenced = 0;
  std::uint64_t ticket = 0;  ///< Nonzero in a request that wants an answer.
  std::uint64_t value = 0;
  Place data{};
  Place word{};
  AtomicRequest atomic{};  ///< None if its width is 0.
};

}  // namespace symfuse::detail
