#pragma once

#include <cstddef>

#include "base/arithmetic.h"

namespace symfuse::detail {

/// From this size on, data would not stay in the cache anyway.
inline constexpr int64_t kStreamingBytes = 4 * kMiB;

/// Streaming stores go around the cache, which saves reading each line of the destination before it is overwritten.
enum class Stores { kCached, kStreaming };

constexpr Stores stores_for(int64_t bytes, int64_t streaming_from = kStreamingBytes) {
  return bytes >= streaming_from ? Stores::kStreaming : Stores::kCached;
}

/// `memmove`. A later release covers the stores of either kind.
void copy_bytes(std::byte* dest, const std::byte* source, int64_t bytes, Stores stores);

inline void copy_bytes(std::byte* dest, const std::byte* source, int64_t bytes) {
  copy_bytes(dest, source, bytes, stores_for(bytes));
}

}  // namespace symfuse::detail
