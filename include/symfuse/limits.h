#pragma once

#include <cstdint>

namespace symfuse {

/// The largest hidden and intermediate size, and the most inputs and outputs of a `Linear`.
inline constexpr std::int64_t kMaxWidth = std::int64_t{1} << 24;
/// The most experts in a layer, and slots of a token.
inline constexpr std::int64_t kMaxExperts = std::int64_t{1} << 20;
inline constexpr std::int64_t kMaxSlots = std::int64_t{1} << 16;
/// The greatest depth of a per-channel int8 product. Beyond it, 32-bit sums could overflow.
inline constexpr std::int64_t kMaxInt8Depth = 131071;
/// The largest size of a key and of a value in attention.
inline constexpr std::int64_t kMaxHeadSize = 1024;
/// The most KV heads in a `KvCache`.
inline constexpr std::int64_t kMaxKvHeads = std::int64_t{1} << 16;
/// The most positions of a sequence, and rows of a `KvCache`.
inline constexpr std::int64_t kMaxPositions = std::int64_t{1} << 30;

}  // namespace symfuse
