#pragma once

#include "base/settings.h"
#include "runtime/transport/hosts.h"
#include "runtime/transport/network/wire.h"

namespace symfuse::detail {

/// The PEs agree on their wire, their addresses and their key. Collective over `peers`, which are the whole job.
OpenWire choose_wire(Bootstrap& peers, const Hosts& hosts, const Identity& identity, const Tuning& tuning,
                     int fewest_threads);

}  // namespace symfuse::detail
