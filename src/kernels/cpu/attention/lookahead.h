#pragma once

#include <array>

#include "kernels/cpu/attention/tiles.h"

namespace symfuse::detail {

/// Fetches a tile's rows from memory while the tile before it is worked on. It goes in the order of the addresses, at
/// an even pace: a CPU drops the prefetches of a long burst.
class Lookahead {
 public:
  /// `tile` may be null. The work will have so many `steps`: calls of `step`, or times that a direct kernel advances
  /// the `cursor`.
  void begin(const Tile* tile, const KvRows& rows, const HeadFormat& format, int64_t steps);

  void step();
  FetchCursor& cursor() { return cursor_; }

 private:
  void add_rows(const std::byte* const* rows, Range columns, int64_t bytes);

  std::array<FetchRun, 2 * kChunk + 1> runs_;
  FetchRun* end_ = nullptr;
  int64_t bytes_ = 0;
  int64_t bytes_in_a_step_ = 0;
  FetchCursor cursor_{};
};

}  // namespace symfuse::detail
