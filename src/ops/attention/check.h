#pragma once

// The checks that attention on arrays and on a cache have in common.

#include "ops/attention/problem.h"
#include "runtime/collective.h"
#include "symfuse/attention.h"

namespace symfuse::detail {

void check_head_size(std::string_view name, int64_t size);

/// Checks a view in main memory whose last axis is contiguous.
void check_host_rows(std::string_view name, const ConstTensorView& view, int rank);

/// Completes `problem`, which has its format, its sequences, and `q` and `out` with sound shapes. `longest` is the most
/// entries of any sequence.
void check_attention(AttentionProblem& problem, int64_t kv_heads, int64_t longest, const AttentionOptions& options);

/// Has the PEs compare the problem. `keys` is a hash of what it attends to.
void compare_attention(Collective& call, Signature& signature, const AttentionProblem& problem, std::uint64_t keys);

/// Of the elements of a view that has passed `check_host_rows`.
std::uint64_t hash_of(ThreadPool& pool, const ConstTensorView& view);
std::uint64_t hash_of(Indices indices);

}  // namespace symfuse::detail
