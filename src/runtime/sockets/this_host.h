#pragma once

// What the kernel says about this host's networks and sockets.

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "runtime/sockets/tcp.h"

namespace symfuse::detail {

/// One address of an interface that is up.
struct Interface {
  std::string name;
  IpAddress address;
  int prefix_bits;
};

/// IPv4 comes first, and link-local IPv6 last.
std::vector<Interface> list_interfaces();

/// The ports of the RDMA cards, such as "mlx5_0:1".
std::vector<std::string> list_rdma_ports();

/// The user of the process that has the other end of a connection, if there is one on this host.
std::optional<uid_t> user_at_other_end(const FileDescriptor& socket);

}  // namespace symfuse::detail
