#pragma once

#include "collectives/gatherer.h"

namespace symfuse::detail {

/// Runs `flow`, and copies what comes from each source to `out`, at `place(source)`.
void gather_into(Gatherer& gatherer, const Flow& flow, std::span<std::byte> out,
                 FunctionRef<int64_t(int source)> place);

}  // namespace symfuse::detail
