#pragma once

// Buffers that one core writes and another reads, again and again.
//
// On AMD's processors a store is slow if another core has read its line and not written it since: such stores wait for
// each other, and take 13 ns a line within a chiplet and 40 ns between two. A store to a line that the other core has
// written, or that no cache holds, takes a fifth of that. These functions arrange for one or the other.

#include <cstddef>
#include <span>

#include "base/copy.h"

namespace symfuse::detail {

/// If not, nothing is handed back.
bool stores_to_read_lines_are_slow();

/// For the only reader of these bytes, when it is done with them and before it lets their writer know. It spoils them.
void hand_back(std::byte* data, int64_t bytes);

/// For the same reader: copies `bytes` of `buffer` to `out`, and puts `next` in their place or else hands them back.
/// Doing both a line at a time keeps the misses of all three in flight together, and takes two thirds of the time.
void take_and_refill(std::byte* out, std::byte* buffer, int64_t bytes, std::span<const std::byte> next, Stores stores);

/// `memcpy` into a buffer that has several readers, of which none can hand it back.
void copy_for_readers(std::byte* dest, const std::byte* source, int64_t bytes);

}  // namespace symfuse::detail
