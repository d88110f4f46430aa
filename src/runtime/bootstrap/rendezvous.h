#pragma once

#include <memory>

#include "runtime/bootstrap/bootstrap.h"

namespace symfuse::detail {

// The rendezvous is a star of TLS connections around PE 0, which listens only until everyone has joined. PEs start in
// any order.

std::unique_ptr<Bootstrap> host_rendezvous(const Identity& identity);
std::unique_ptr<Bootstrap> join_rendezvous(const Identity& identity);

}  // namespace symfuse::detail
