#pragma once

#include <memory>

#include "base/file_descriptor.h"
#include "runtime/bootstrap/bootstrap.h"

namespace symfuse::detail {

/// An all-gather through the key-value store that torchrun keeps at MASTER_ADDR and MASTER_PORT. It speaks the store's
/// protocol, as of PyTorch 2.2, so a program need not link PyTorch.
std::unique_ptr<Bootstrap> join_torch_store(const Identity& identity);

/// The same, on a connection to the store at `url`, if one has come about.
std::unique_ptr<Bootstrap> join_torch_store(const Identity& identity, FileDescriptor socket, std::string url);

}  // namespace symfuse::detail
