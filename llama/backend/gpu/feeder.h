#pragma once

#include <ggml-cpp.h>

#include <condition_variable>
#include <mutex>

#include "backend/gpu/schedule.h"

namespace symfuse::llama {

/// Takes loads to a GPU and has it multiply them, through ggml's public interface. It has two streams of its own there,
/// so that a load travels while the one before it is multiplied.
class Feeder {
 public:
  struct NoRoom : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  explicit Feeder(ggml_backend_dev_t device) : device_(device) {}

  /// Whether the GPU has kernels for all that a load of this block needs.
  static bool can_multiply(ggml_backend_dev_t device, const MoeBlock& block);

  struct Task {
    const MoeBlock& block;
    const ggml_tensor* x_on_gpu;  ///< The block's input, where this GPU has computed it. Otherwise null.
    std::span<const Experts> loads;
    bool is_all;  ///< Whether the PEs have no share.
  };

  /// On the calling thread, `fill` writes each load to the pinned memory that it is given, and may then do other work.
  /// Another thread feeds the GPU meanwhile. Returns the sums of the loads' results, fp32 [tokens, hidden]. If the task
  /// `is_all`, they are in the block's output, which the GPU may write once it has the last load.
  using Fill = std::function<void(std::size_t load, std::byte* weights, const std::function<void()>& hand_over)>;
  const float* multiply(const Task& task, Rates& rates, const Fill& fill);

 private:
  /// A count that one thread raises and the other waits for.
  class Progress {
   public:
    void reset() { raise(0); }
    void raise(std::size_t count);
    void abandon() { raise(kAbandoned); }
    /// False if it will never come.
    bool wait_for(std::size_t count);

   private:
    static constexpr std::size_t kAbandoned = -1;

    std::mutex mutex_;
    std::condition_variable changed_;
    std::size_t count_ = 0;
  };

  /// Where every other load lies.
  struct Lane {
    ggml_backend_buffer_ptr pinned;
    ggml_gallocr_ptr on_gpu;
  };

  void open();
  std::byte* grow_pinned(ggml_backend_buffer_ptr& buffer, int64_t bytes);
  void place(const Task& task, ggml_tensor* x, ggml_tensor* sum);
  void feed(const Task& task, float* sums, Rates& rates);

  ggml_backend_dev_t device_;
  ggml_backend_ptr link_;
  ggml_backend_ptr cores_;
  std::array<Lane, kBuffersForLoads> lanes_;
  ggml_backend_buffer_ptr batch_;  ///< The tokens and their sums, on the GPU.
  ggml_backend_buffer_ptr sums_;   ///< Pinned.
  Progress filled_;
  Progress sent_;
};

}  // namespace symfuse::llama
