#pragma once

// The one order of attention's sums, which no slicing or batching changes.
//
// A sequence is cut into chunks by position. The chunks are dealt to the stripes in turn, each stripe is folded in
// order, and a binary tree merges the stripes. They are numbered as the tree's leaves, and the deal takes them with
// their bits reversed. So the root parts the even chunks from the odd, and each subtree has an even share of any
// context:
//
//   chunks     0 8 ..   4 12 ..   2 10 ..   6 14 ..   1 9 ..   5 13 ..   3 11 ..   7 15 ..
//   stripes      0         1         2         3        4         5         6         7       (here 8, not 256)
//                 \_______/           \_______/          \_______/           \_______/
//                     \___________________/                  \___________________/
//                               \______________________________________/

#include "base/arithmetic.h"
#include "kernels/cpu/attention/table.h"

namespace symfuse::detail {

/// Enough for one token and one KV head to keep every thread of a large machine busy.
inline constexpr int64_t kStripes = 256;

/// A *shard* is the smallest subtree that a PE holds. A query that sees few of a shard's positions gathers them.
inline constexpr int64_t kShards = 32;
inline constexpr int64_t kStripesInAShard = kStripes / kShards;

/// The stripe of a chunk. It is also the first chunk of a stripe.
constexpr int64_t stripe_of(int64_t chunk) {
  chunk = (chunk & 0x0f) << 4 | (chunk >> 4 & 0x0f);
  chunk = (chunk & 0x33) << 2 | (chunk >> 2 & 0x33);
  return (chunk & 0x55) << 1 | (chunk >> 1 & 0x55);
}

constexpr int64_t shard_of_position(int64_t position) { return stripe_of(position / kChunk) / kStripesInAShard; }

/// Of three stripes in rising order, whether the tree joins the first two before it joins the last two.
constexpr bool joins_earlier(int64_t first, int64_t second, int64_t third) {
  return (first ^ second) < (second ^ third);
}

}  // namespace symfuse::detail
