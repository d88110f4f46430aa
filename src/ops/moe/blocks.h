#pragma once

#include <span>

#include "base/arithmetic.h"

namespace symfuse::detail {

/// Rows that meet one expert's weights together.
struct ExpertBlock {
  int64_t expert;  ///< Among this PE's.
  Range rows;
};

/// Cuts each expert's rows into the fewest blocks of at most `height`, and calls `visit(block)` for each. The rows of
/// expert i begin at `first_row[i]`.
template <class Visit>
void for_each_block(std::span<const int64_t> first_row, int64_t height, Visit visit) {
  for (int64_t expert = 0; expert + 1 < std::ssize(first_row); ++expert) {
    const Range rows{first_row[expert], first_row[expert + 1] - first_row[expert]};
    for (int64_t index = 0, count = rows.count > 0 ? ceil_div(rows.count, height) : 0; index < count; ++index) {
      const Range part = even_part(rows.count, count, index);
      visit(ExpertBlock{expert, rows.part(part.first, part.count)});
    }
  }
}

}  // namespace symfuse::detail
