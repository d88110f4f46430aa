#pragma once

#include <ggml-cpp.h>

#include <vector>

#include "backend/moe_block.h"

namespace symfuse::llama {

/// Computes the parts of a graph that the scheduler hands over, for one of llama.cpp's contexts. Products with packed
/// weights run on symfuse, a whole MoE block in one call. ggml's CPU back end does what lies between them.
class Runner {
 public:
  void set_threads(int threads) { threads_ = threads; }

  ggml_status run(const ggml_cgraph& graph);

 private:
  // Each starts at the node `first`, and returns the one after the last that it has computed.
  int multiply_dense(const ggml_cgraph& graph, int first);
  int multiply_experts(const ggml_cgraph& graph, int first);
  int hand_to_ggml(const ggml_cgraph& graph, int first, ggml_status& status);

  void run_block(const MoeBlock& block);
  void multiply_routed(const ggml_tensor& node);

  /// All rows of a tensor, as fp32. They are a copy unless they lie at even steps, or one after the other if `tight`.
  ConstTensorView rows_of(const ggml_tensor& tensor, bool tight = false);
  ConstTensorView copy_rows(const ggml_tensor& tensor);
  ConstTensorView copy_ids(const ggml_tensor& ids, int64_t slots);

  int threads_ = 0;
  ggml_backend_ptr cpu_;
  std::vector<float> rows_;
  std::vector<std::int32_t> ids_;
  std::vector<float> weights_;
};

}  // namespace symfuse::llama
