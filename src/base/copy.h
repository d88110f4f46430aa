#pragma once

#include <cstddef>

#include "base/arithmetic.h"

namespace symfuse::detail {

/// From this size on, data would not stay in the cache anyway.
inline constexpr int64_t kStreamingBytes = 4 * kMiB;

/// `memmove`, for a piece of a transfer of `total` bytes. A large transfer goes around the cache, which saves reading
/// each line of the destination before it is overwritten. Either way a later release covers the stores.
void copy_bytes(std::byte* dest, const std::byte* source, int64_t bytes, int64_t total);

}  // namespace symfuse::detail
