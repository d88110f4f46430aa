#pragma once

#include <optional>
#include <stdexcept>
#include <string>

#include "symfuse/export.h"

namespace symfuse {

/// Later releases may add codes.
enum class ErrorCode {
  kInvalidArgument = 1,  ///< A bad argument or setting.
  kMismatch,             ///< The PEs of a team made different calls.
  kOutOfMemory,
  kTimeout,      ///< A deadline passed.
  kPeerLost,     ///< A PE died, or left while others needed it.
  kAborted,      ///< A PE called `Team::abort`, or an exception ended its part of a collective.
  kClosed,       ///< The team has been closed.
  kSystem,       ///< The operating system refused something.
  kInterrupted,  ///< A callback of `InitOptions` ended a wait or a computation.
};

/// What the library throws. It never prints, exits or installs a signal handler.
class SYMFUSE_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, std::optional<int> pe = std::nullopt)
      : std::runtime_error(message), code_(code), pe_(pe) {}

  ErrorCode code() const noexcept { return code_; }

  /// The PE at fault, by its number in the whole job, if there is one.
  std::optional<int> pe() const noexcept { return pe_; }

 private:
  ErrorCode code_;
  std::optional<int> pe_;
};

}  // namespace symfuse
