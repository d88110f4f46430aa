#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/deadline.h"

namespace symfuse::detail {

/// Messages between PEs, in no promised order: all that the library asks of TLS or of UCX. One thread at a time calls
/// it, and it calls its listener only from within those calls.
class Wire {
 public:
  using Bytes = std::span<const std::byte>;

  /// What follows a message's header. Short data comes with it. Long data waits until it is fetched into its
  /// place, and may hold up the sender's later messages meanwhile.
  struct Payload {
    const std::byte* data = nullptr;
    std::size_t bytes = 0;
    void* claim = nullptr;  ///< Set if the data has yet to be fetched. It must go to `fetch` or to `discard`.
  };

  class Listener {
   public:
    /// The header and the payload's data last only for the call.
    virtual void on_message(Bytes header, const Payload& payload) noexcept = 0;
    virtual void on_broken(int pe) noexcept = 0;
    /// Bytes between `pe` and this PE were changed on the way. `on_broken` follows.
    virtual void on_tampered(int pe) noexcept = 0;

   protected:
    ~Listener() = default;
  };

  /// Hears of the end of a `send` or a `fetch` that returned `kUnderWay`.
  class Watch {
   public:
    virtual void on_ended(bool done) noexcept = 0;

   protected:
    ~Watch() = default;
  };

  enum class Outcome { kDone, kUnderWay, kFailed };

  /// Ends whatever is under way, and touches no buffer afterwards.
  virtual ~Wire() = default;

  virtual std::vector<std::byte> address() const = 0;
  /// Both PEs call it, for each other.
  virtual void connect(int pe, Bytes address) = 0;
  /// Works on those connections until the deadline, and returns a PE whose connection is not ready then.
  virtual std::optional<int> finish_connecting(const Deadline& /*deadline*/) { return std::nullopt; }

  /// Borrows `header` and `data` until it has ended. It may wait for `flush` or `progress`, to leave with others.
  virtual Outcome send(int pe, Bytes header, Bytes data, Watch& watch) noexcept = 0;
  virtual Outcome fetch(void* claim, std::span<std::byte> dest, Watch& watch) noexcept = 0;
  virtual void discard(void* claim) noexcept = 0;

  /// Starts the sends that wait. Returns whether there were any.
  virtual bool flush() noexcept { return false; }
  /// Whether `progress` has work that no event will announce.
  virtual bool has_work() const noexcept { return false; }
  /// Does what can be done now. Returns whether there was anything.
  virtual bool progress() noexcept = 0;

  /// Returns a file that becomes readable when `progress` has work, or -1 if it has some now.
  virtual int arm() noexcept = 0;
};

using OpenWire = std::function<std::unique_ptr<Wire>(Wire::Listener& listener)>;

}  // namespace symfuse::detail
