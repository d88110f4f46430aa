#pragma once

#include <cstdint>

namespace symfuse::detail {

using std::int64_t;

inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kKiB = int64_t{1} << 10;
inline constexpr int64_t kMiB = int64_t{1} << 20;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

/// The half-open interval [first, first + count).
struct Range {
  int64_t first = 0;
  int64_t count = 0;

  constexpr int64_t end() const { return first + count; }

  /// At most `length` of it, from `offset` on. Past its end that is nothing.
  constexpr Range part(int64_t offset, int64_t length) const {
    const int64_t skipped = offset < count ? offset : count;
    return {first + skipped, length < count - skipped ? length : count - skipped};
  }

  /// What it has in common with `other`.
  constexpr Range within(Range other) const {
    const int64_t start = first > other.first ? first : other.first;
    const int64_t stop = end() < other.end() ? end() : other.end();
    return {start, stop > start ? stop - start : 0};
  }
};

/// Part `index` of [0, total) cut into `parts` runs whose lengths differ by at most one, the longer ones first.
constexpr Range even_part(int64_t total, int64_t parts, int64_t index) {
  const int64_t base = total / parts;
  const int64_t longer = total % parts;
  return {index * base + (index < longer ? index : longer), base + (index < longer ? 1 : 0)};
}

/// `even_part`, cut only at multiples of `step`. With fewer steps than parts, the last ones are empty.
constexpr Range aligned_part(int64_t total, int64_t parts, int64_t index, int64_t step) {
  const Range steps = even_part(ceil_div(total, step), parts, index);
  return Range{0, total}.part(steps.first * step, steps.count * step);
}

/// The part of [0, total) that corresponds to `part` of [0, whole).
constexpr Range scaled_part(int64_t total, int64_t whole, Range part) {
  const int64_t first = ceil_div(total * part.first, whole);
  return {first, ceil_div(total * part.end(), whole) - first};
}

}  // namespace symfuse::detail
