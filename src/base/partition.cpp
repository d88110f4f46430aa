#include "base/partition.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace symfuse::detail {

std::vector<Range> cut_evenly(std::span<const Piece> pieces, int parts) {
  struct Way {
    /// The sum of the squares of the runs' cores, which is least if they are equal, and the closeness at the cuts.
    std::pair<int64_t, int64_t> cost;
    int64_t last_run = 0;  ///< Where that begins.
  };
  const int64_t count = std::ssize(pieces);
  int64_t total = 0;
  for (const Piece& piece : pieces) total += piece.cores;
  // Only a shortcut for the many cores of a node: of equal pieces, no run takes more than its even share.
  const bool are_equal = total == count * std::ranges::max(pieces, {}, &Piece::cores).cores;
  const int64_t longest = are_equal ? ceil_div(count, parts) : count;

  // best[runs][end] cuts the pieces before `end` into that many runs.
  std::vector best(parts + 1, std::vector<std::optional<Way>>(count + 1));
  best[0][0] = Way{};
  for (int runs = 1; runs <= parts; ++runs) {
    for (int64_t end = runs; end <= count; ++end) {
      std::optional<Way>& way = best[runs][end];
      for (int64_t first = end - 1, cores = 0; first >= std::max<int64_t>(end - longest, 0); --first) {
        cores += pieces[first].cores;
        const std::optional<Way>& before = best[runs - 1][first];
        if (!before) continue;
        const std::pair cost(before->cost.first + cores * cores, before->cost.second + pieces[first].closeness);
        if (!way || cost < way->cost) way = {cost, first};
      }
    }
  }

  std::vector<Range> runs(parts);
  for (int64_t run = parts, end = count; run > 0; --run) {
    const int64_t first = best[run][end].value().last_run;
    runs[run - 1] = {first, std::exchange(end, first) - first};
  }
  return runs;
}

std::vector<int> apportion(std::span<const Piece> pieces, int parts) {
  std::vector<int> counts(pieces.size(), 1);
  for (int64_t given = std::ssize(pieces); given < parts; ++given) {
    std::size_t roomiest = 0;  // The piece whose parts would have the most cores with one part more.
    for (std::size_t i = 1; i < pieces.size(); ++i) {
      if (pieces[i].cores * (counts[roomiest] + 1) > pieces[roomiest].cores * (counts[i] + 1)) roomiest = i;
    }
    ++counts[roomiest];
  }
  return counts;
}

}  // namespace symfuse::detail
