#pragma once

#include <string>
#include <vector>

#include "runtime/sockets/tcp.h"

namespace symfuse::detail {

/// The parts of `tcp://host:port`. The host is a name, an IPv4 address, or an IPv6 address in brackets.
struct Url {
  explicit Url(const std::string& text);

  std::string host;
  int port = 0;
};

class ResolvedUrl {
 public:
  explicit ResolvedUrl(const std::string& url);

  bool is_loopback() const;

  /// Debian gives a host's own name the address 127.0.1.1, which no other host can reach: with `for_other_hosts`, that
  /// stands for all interfaces.
  FileDescriptor listen(bool for_other_hosts) const;

  /// Tries each address once. Returns no socket if nobody listens.
  FileDescriptor connect(const Deadline& deadline) const;

 private:
  std::string url_;
  bool is_a_name_;
  std::vector<Endpoint> endpoints_;
};

}  // namespace symfuse::detail
