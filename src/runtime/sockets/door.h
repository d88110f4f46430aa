#pragma once

#include <poll.h>

#include <deque>
#include <vector>

#include "runtime/sockets/tcp.h"
#include "runtime/sockets/tls.h"

namespace symfuse::detail {

/// A listener that lets in those who have the secret. Nothing here blocks, so a stranger who stays silent holds up
/// nobody. If too many wait, the oldest that has not shown the key is dropped.
class Door {
 public:
  /// Up to `expected` callers are members, who may all arrive at once.
  Door(FileDescriptor listener, Tls tls, int64_t expected);

  Endpoint endpoint() const { return local_end(listener_); }

  /// Adds those that become readable when `let_in` has work.
  void list_sockets(std::vector<pollfd>& sockets) const;

  /// Returns the streams whose handshakes have just succeeded.
  std::vector<TlsStream> let_in();

 private:
  void accept_some();

  FileDescriptor listener_;
  Tls tls_;
  int64_t expected_;
  std::deque<TlsStream> waiting_;  ///< In the order of their arrival.
};

}  // namespace symfuse::detail
