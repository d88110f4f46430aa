#pragma once

#include <string>

#include "runtime/sockets/tcp.h"
#include "runtime/transport/hosts.h"

namespace symfuse::detail {

/// The one address on which this PE listens and connects. Collective over `peers`, which are the whole job. It is the
/// first that there is of:
///
/// 1. loopback, if that reaches every PE;
/// 2. the one that `interface` names, unless that is empty;
/// 3. the one that reaches the bootstrap's medium, or if nobody knows where that is, PE 0;
/// 4. the one that reaches another PE's. That is for the medium's own host, which may see it on loopback.
IpAddress choose_own_address(Bootstrap& peers, const Hosts& hosts, const std::string& interface);

}  // namespace symfuse::detail
