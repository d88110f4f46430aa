#pragma once

#include "backend/gpu/arrivals.h"
#include "backend/gpu/feeder.h"
#include "backend/gpu/rounds.h"

namespace symfuse::llama {

/// Shares the long batches of one of llama.cpp's contexts between the PEs and a GPU. llama.cpp sends weights to a GPU
/// for such batches too, but only those that it holds itself, and the CPU then does nothing.
class Sharer {
 public:
  /// With a `share`, the GPU gets that part of the experts' rows. Without, it gets what the measured rates suggest.
  Sharer(ggml_backend_dev_t gpu, std::optional<double> share);

  /// Whether a dense product is to run on the GPU. ggml's scheduler then reads its matrix back and sends it there.
  bool hands_over(const ggml_tensor& product) const;

  /// `product` is the block's first.
  bool can_share(const MoeBlock& block, const ggml_tensor& product) const;

  /// `on_pes_alone` runs the block as if there were no GPU.
  void run(Leader& leader, const MoeBlock& block, Arrivals& arrivals, const std::function<void()>& on_pes_alone);

 private:
  const ggml_tensor* x_on_gpu(const MoeBlock& block, const Arrivals& arrivals) const;
  bool is_trial() const;
  Schedule schedule(Experts experts, const Sizes& sizes, bool gpu_has_tokens) const;
  void share(Leader& leader, Feeder& feeder, const MoeBlock& block, Arrivals& arrivals, const Schedule& schedule);

  ggml_backend_dev_t gpu_;
  std::optional<double> share_;
  int64_t least_dense_rows_;
  std::optional<Feeder> feeder_;  ///< None once the GPU has had no room.
  Rounds rounds_;
  Rates rates_;
  Rate overrun_;            ///< For each second that a schedule should have taken.
  std::size_t blocks_ = 0;  ///< With the present one.
};

}  // namespace symfuse::llama
