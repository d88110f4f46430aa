#pragma once

#include <algorithm>

#include "kernels/cpu/attention/kv_rows.h"
#include "kernels/cpu/attention/order.h"

namespace symfuse::detail {

/// An array with a row for each of a KV head's queries. Query `token * group + head` is that head of that token.
/// Strides are in bytes.
template <class Byte>
struct ByQuery {
  Byte* data = nullptr;
  DType type = DType::kFloat32;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  Byte* row(int64_t query, int64_t group) const {
    return data + query / group * token_stride + query % group * head_stride;
  }
};

/// What all tasks of a call have in common.
struct AttentionRules {
  HeadFormat format;
  int64_t group;  ///< The heads that share a KV head.
  float scale;
  float soft_cap;  ///< Or 0.
  bool causal;
  int64_t window;  ///< Longer than any distance, if there is none.

  /// The entries that a token sees, but for the mask.
  Range entries_seen_by(const Context& context, int64_t token) const {
    const int64_t position = context.position_of_query(token);
    return context.entries_at({position - window + 1, causal ? window : 2 * window - 1});
  }
};

/// Some queries of one sequence and KV head, and the part of the context that a subtree has.
struct AttentionTask {
  const Context& context;
  KvRows rows;
  ByQuery<const std::byte> q;
  ByQuery<const std::byte> mask;  ///< May have no data.
  const float* slopes;            ///< By head of the group, in base 2, or null.
  Range queries;
  Range stripes;
};

/// Hands out whole cache lines of a thread's scratch memory. Without any, it counts.
class Carver {
 public:
  explicit Carver(std::byte* memory) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t offset = used_;
    used_ += round_up(count * int64_t{sizeof(T)}, kCacheLine);
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + offset);
  }

  int64_t used() const { return used_; }

 private:
  std::byte* const memory_;
  int64_t used_ = 0;
};

}  // namespace symfuse::detail
