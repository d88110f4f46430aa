#include "runtime/bootstrap/bootstrap.h"

#include <algorithm>

#include "base/errors.h"

namespace symfuse::detail {

void Bootstrap::together(FunctionRef<void()> step) {
  ErrorRecord mine;
  try {
    step();
  } catch (...) {
    mine = ErrorRecord(attribute(current_error(), "init", rank_));
  }
  // Records are large and failures rare, so the codes go first.
  const std::vector<int> codes = all_gather(mine.code);
  const auto failed = std::find_if(codes.begin(), codes.end(), [](int code) { return code != 0; });
  if (failed != codes.end()) throw all_gather(mine)[failed - codes.begin()].to_error();
}

}  // namespace symfuse::detail
