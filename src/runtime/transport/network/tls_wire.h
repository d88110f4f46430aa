#pragma once

#include "runtime/transport/network/tls_mesh.h"
#include "runtime/transport/network/wire.h"

namespace symfuse::detail {

std::unique_ptr<Wire> open_tls_wire(const TlsOptions& options, Wire::Listener& listener);

}  // namespace symfuse::detail
