#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/sockets/door.h"

namespace symfuse::detail {

struct TlsOptions {
  int pe;
  int pes;
  int peers;  ///< Those that it connects to.
  int lanes;  ///< The connections to each. All PEs have the same number.
  IpAddress address;
  Range ports;
  Secret secret;
  std::string job;  ///< A name that no other job has.
};

/// Sets up a PE's TLS connections. Of two PEs, the one with the higher number calls. A connection's identity names the
/// job, both PEs and the lane, and each is let in once.
class TlsMesh {
 public:
  struct Connection {
    int pe;
    int lane;
    TlsStream stream;
  };

  /// Starts to listen.
  explicit TlsMesh(TlsOptions options);

  Endpoint endpoint() const { return door_.endpoint(); }
  void connect(int pe, const Endpoint& endpoint);

  /// As `Wire::finish_connecting`.
  std::optional<int> finish(const Deadline& deadline);
  std::vector<Connection>& ready() { return ready_; }

 private:
  struct Call : Connection {
    Endpoint endpoint;
  };

  std::string identity(int caller, int callee, int lane) const;
  void dial(Call& call) const;
  void go_on(Call& call) const;

  const TlsOptions options_;
  const Tls tls_;
  Door door_;
  std::vector<Call> calls_;
  std::map<std::string, Connection> expected_;  ///< By identity.
  std::vector<Connection> ready_;
};

}  // namespace symfuse::detail
