#pragma once

#include <cstdlib>
#include <numeric>
#include <vector>

#include "support/jobs.h"
#include "support/properties.h"
#include "support/weights.h"

namespace symfuse::test {

/// Who brings which tokens of a batch.
struct Sources {
  std::vector<int64_t> counts;  ///< By PE.
  bool same = false;

  int pes() const { return static_cast<int>(counts.size()); }
  int64_t total() const { return same ? counts[0] : first(pes()); }
  int64_t first(int pe) const { return same ? 0 : std::accumulate(counts.begin(), counts.begin() + pe, int64_t{0}); }
  std::vector<int64_t> rows(int pe) const {
    std::vector<int64_t> rows(counts[pe]);
    std::iota(rows.begin(), rows.end(), first(pe));
    return rows;
  }
};

/// Inside a property: each PE has its own tokens, or only one has any, or all have the same. There may be none.
inline Sources draw_sources(int pes) {
  const auto count = [] { return draw(0, draw_from<int>({0, 1, 1, 7, 7, 60, 400})); };
  const int64_t way = draw(0, 2);
  Sources sources{std::vector<int64_t>(pes, way == 2 ? count() : 0), way == 2};
  if (way == 1) sources.counts[draw(0, pes - 1)] = count();
  for (int pe = 0; pe < pes && way == 0; ++pe) sources.counts[pe] = count() / (pes > 3 ? 4 : 1);
  return sources;
}

/// Inside a property: any pool, and a workspace from a few tokens' worth up.
inline InitOptions draw_options(int pes) {
  return {.threads = draw_from<int>({1, 1, 2, 3, pes <= 2 ? 17 : 4, pes <= 2 ? 64 : 1}),
          .workspace_bytes = draw_from<int64_t>({int64_t{50000} * pes, 1 << 20, 1 << 26})};
}

/// A matrix's own rows, as a loader would bring them. Each output has scales of its own.
inline Weight only_rows(Weight matrix, RowRange rows) {
  for (ConstTensorView* view :
       {&matrix.data, &matrix.scales, &matrix.zero_points, &matrix.global_scale, &matrix.bias}) {
    if (view->rank() == 0) continue;
    Dims shape = view->shape();
    shape[0] = rows.count;
    *view = {static_cast<const std::byte*>(view->data()) + rows.first * view->stride(0) * size_of(view->dtype()),
             view->dtype(), shape, view->strides()};
  }
  return matrix;
}

/// While it lives, new jobs believe that they run on the machine that this describes, in hwloc's words.
class PretendedMachine {
 public:
  explicit PretendedMachine(const char* description) { set_variable("HWLOC_SYNTHETIC", description); }
  PretendedMachine(const PretendedMachine&) = delete;
  PretendedMachine& operator=(const PretendedMachine&) = delete;
  ~PretendedMachine() { set_variable("HWLOC_SYNTHETIC", nullptr); }
};

}  // namespace symfuse::test
