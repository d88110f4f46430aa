#pragma once

// Attention for one query in fp64, straight from its definition.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <vector>

namespace symfuse::test {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Attended {
  std::vector<double> values;
  /// The mean of each value's largest magnitude, under the same weights. An error in a weight counts in these units.
  double magnitude = 0;
};

/// Scores of minus infinity are left out, whatever their values are.
inline Attended attend_exactly(std::span<const double> scores, double sink, std::int64_t size,
                               const std::function<const float*(std::int64_t index)>& value) {
  Attended result{std::vector<double>(size)};
  double top = sink;
  for (const double score : scores) top = std::max(top, score);
  if (top == -kInfinity) return result;
  double sum = std::exp(sink - top);
  for (const double score : scores) sum += std::exp(score - top);
  for (std::int64_t index = 0; index < std::ssize(scores); ++index) {
    if (scores[index] == -kInfinity) continue;
    const double weight = std::exp(scores[index] - top) / sum;
    const float* const row = value(index);
    float largest = 0;
    for (std::int64_t i = 0; i < size; ++i) {
      result.values[i] += weight * row[i];
      largest = std::max(largest, std::abs(row[i]));
    }
    result.magnitude += weight * largest;
  }
  return result;
}

inline double dot(const float* a, const float* b, std::int64_t size) {
  double sum = 0;
  for (std::int64_t i = 0; i < size; ++i) sum += double{a[i]} * b[i];
  return sum;
}

}  // namespace symfuse::test
