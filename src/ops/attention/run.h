#pragma once

#include "base/function_ref.h"
#include "base/pages.h"
#include "ops/attention/plan.h"
#include "runtime/collective.h"

namespace symfuse::detail {

/// What a team keeps from call to call, so that steady ones allocate nothing.
struct AttentionBuffers {
  AttentionProblem problem;
  AttentionPlan plan;
  Pages partials;
};

/// After an `open` that has filled in the problem. `rows_of` is asked only for heads of which this PE has a part.
void run_attention(Collective& call, AttentionBuffers& buffers, FunctionRef<KvRows(int64_t kv_head)> rows_of);

}  // namespace symfuse::detail
