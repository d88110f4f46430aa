#pragma once

#include <vector>

#include "kernels/cpu/attention/task.h"
#include "symfuse/tensor.h"

namespace symfuse::detail {

/// A call of attention that has passed its checks, whether on arrays or on a cache. The entries of a batch of arrays
/// are alike, so here they are one sequence with more KV heads.
struct AttentionProblem {
  struct Sequence {
    Context context;
    Range tokens;
  };

  AttentionRules rules{};
  // [batch, heads, tokens, size]. The mask may have no data, and repeats along an axis by a stride of 0.
  TensorView out;
  ConstTensorView q;
  ConstTensorView mask;
  // By head, in base 2. They are empty if there are none.
  std::vector<float> slopes;
  std::vector<float> sinks;
  std::vector<Sequence> sequences;

  int64_t tokens() const { return q.size(2); }
  int64_t kv_heads() const { return q.size(0) * q.size(1) / rules.group; }
  /// Of the group that shares `kv_head`, within its entry of the batch.
  int64_t first_head(int64_t kv_head) const { return kv_head * rules.group % q.size(1); }

  /// The rows of `view` that belong to a KV head, from a token on.
  template <class Void>
  auto by_query(const BasicTensorView<Void>& view, int64_t kv_head, int64_t token) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    if (view.data() == nullptr) return ByQuery<Byte>{};
    const int64_t size = size_of(view.dtype());
    const int64_t offset = kv_head * rules.group / q.size(1) * view.stride(0) + first_head(kv_head) * view.stride(1) +
                           token * view.stride(2);
    return ByQuery<Byte>{static_cast<Byte*>(view.data()) + offset * size, view.dtype(), view.stride(2) * size,
                         view.stride(1) * size};
  }
};

}  // namespace symfuse::detail
