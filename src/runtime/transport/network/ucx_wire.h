#pragma once

#include <string>

#include "runtime/transport/network/wire.h"

namespace symfuse::detail {

struct UcxOptions {
  int pes;
  std::string devices;  ///< Unless the user has set UCX_NET_DEVICES.
};

/// Loads the UCX module, and opens a wire.
std::unique_ptr<Wire> open_ucx_wire(const UcxOptions& options, Wire::Listener& listener);

/// The module's entry point.
using OpenUcxWire = Wire*(const UcxOptions& options, Wire::Listener& listener);

}  // namespace symfuse::detail
