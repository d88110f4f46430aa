#pragma once

#include <ggml-cpp.h>

#include <unordered_map>

#include "backend/gpu/routes.h"

namespace symfuse::llama {

/// Collective, by orders. The PEs write the experts' matrices to `weights` in ggml's layout, stack after stack.
void unpack_load(Leader& leader, const MoeBlock& block, Experts experts, std::byte* weights);

/// A graph of ggml that adds the results of some experts to a batch's sums. Its nodes are copies of the block's own,
/// with a row for each slot that goes to those experts. So it needs to know no activation, bias or scale.
class LoadGraph {
 public:
  /// `x` and `sum` are [hidden, tokens], on the GPU.
  LoadGraph(const MoeBlock& block, Experts experts, ggml_tensor* x, ggml_tensor* sum);

  ggml_cgraph* graph() const { return graph_; }
  Experts experts() const { return experts_; }
  std::size_t input_bytes() const;

  /// Starts sending the inputs, once the graph has memory. `staging` has room for them all, and begins with what
  /// `unpack_load` wrote.
  void send(ggml_backend_t stream, std::byte* staging) const;

 private:
  struct Row {
    Expert::Slot slot;
    std::int32_t expert;  ///< Within the load.
    int earlier;          ///< How many rows before it, in its part, have the same token.
  };

  void add_part(std::span<Row> rows);
  ggml_tensor* copy_of(const ggml_tensor* node, std::span<const Row> rows);
  ggml_tensor* biases_of(const ggml_tensor& all);
  ggml_tensor* input(ggml_type type, std::array<int64_t, 3> sizes, const void* data);
  /// One value for each of the rows, along `axis`.
  template <class Get>
  ggml_tensor* input_by_row(std::span<const Row> rows, int axis, Get get);

  const MoeBlock& block_;
  const Experts experts_;
  ggml_tensor* const x_;
  ggml_tensor* sum_;
  ggml_context_ptr context_;
  ggml_cgraph* graph_;
  std::unordered_map<const ggml_tensor*, ggml_tensor*> weights_;  ///< In the place of the block's, in all parts.
  std::unordered_map<const ggml_tensor*, ggml_tensor*> copies_;   ///< In the present part.
  std::vector<std::pair<ggml_tensor*, const void*>> inputs_;      ///< With their values, or null for the weights.
  std::vector<std::vector<std::byte>> storage_;
};

}  // namespace symfuse::llama
