#pragma once

#include <memory>

#include "runtime/transport/shared_memory.h"
#include "symfuse/init.h"

namespace symfuse::detail {

/// `symfuse::init`, for a PE that may share its mappings with others in this process.
Team init(const InitOptions& options, std::shared_ptr<Mapper> mapper);

}  // namespace symfuse::detail
