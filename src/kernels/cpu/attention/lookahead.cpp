#include "kernels/cpu/attention/lookahead.h"

#include <utility>

namespace symfuse::detail {

void Lookahead::begin(const Tile* tile, const KvRows& rows, const HeadFormat& format, int64_t steps) {
  end_ = runs_.data();
  bytes_ = 0;
  if (tile != nullptr && rows.slots != nullptr) {
    add_rows(tile->keys.data(), tile->columns, rows.measures_offset + int64_t{sizeof(Measures)});
  } else if (tile != nullptr) {
    add_rows(tile->keys.data(), tile->columns, format.keys.bytes());
    if (rows.values != rows.keys) add_rows(tile->values.data(), tile->columns, format.values.bytes());
  }
  // The kernels idle on a line that is in the cache.
  *end_ = {reinterpret_cast<std::uintptr_t>(this), kNoEnd};
  bytes_in_a_step_ = ceil_div(bytes_, steps);
  cursor_ = {runs_[0], &runs_[1], std::min(kCacheLine, ceil_div(bytes_in_a_step_, kFetchedAtOnce))};
}

void Lookahead::add_rows(const std::byte* const* rows, Range columns, int64_t bytes) {
  const auto address = [&](int64_t column) { return reinterpret_cast<std::uintptr_t>(rows[column]); };
  std::uintptr_t gaps = 0;
  for (int64_t column = columns.first + 1; column < columns.end(); ++column)
    gaps |= address(column) - address(column - 1) - bytes;
  if (gaps == 0) bytes *= std::exchange(columns.count, 1);
  for (int64_t column = columns.first; column < columns.end(); ++column) {
    if (rows[column] == nullptr) continue;
    const FetchRun run{address(column) & -kCacheLine, (address(column) + bytes + kCacheLine - 1) & -kCacheLine};
    *end_++ = run;
    bytes_ += static_cast<int64_t>(run.end - run.begin);
  }
}

void Lookahead::step() {
  FetchRun run = cursor_.run;
  for (int64_t left = bytes_in_a_step_; left > 0 && run.end != kNoEnd;) {
    const std::uintptr_t end = std::min(run.end, run.begin + left);
    for (; run.begin < end; run.begin += kCacheLine, left -= kCacheLine)
      __builtin_prefetch(reinterpret_cast<const void*>(run.begin), 0, 2);
    if (run.begin >= run.end) run = *cursor_.later_runs++;
  }
  cursor_.run = run;
}

}  // namespace symfuse::detail
