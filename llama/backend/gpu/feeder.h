#pragma once

#include <ggml-cpp.h>

#include <optional>

#include "backend/gpu/load.h"
#include "backend/gpu/schedule.h"

namespace symfuse::llama {

/// Takes loads to a GPU and has it multiply them, through ggml's public interface. The loads alternate between two
/// buffers, each with a stream of its own, so that one travels while the one before it is multiplied. All work is
/// queued ahead, so the GPU needs no thread that would take a core from the PEs.
class Feeder {
 public:
  struct NoRoom : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  explicit Feeder(ggml_backend_dev_t device) : device_(device) {}

  /// Whether the GPU has kernels for all that a load of this block needs.
  static bool can_multiply(ggml_backend_dev_t device, const MoeBlock& block);

  /// `x_on_gpu` is the block's input where this GPU has computed it. If that is null, the input is sent.
  void begin(const MoeBlock& block, const ggml_tensor* x_on_gpu);

  /// Waits for a buffer, and returns the pinned memory for the next load's weights.
  std::byte* prepare(Experts experts);
  /// Queues that load. With `rates`, it waits for each step, and notes how long that took.
  void launch(Rates* rates);

  /// Queues writing the sums of all loads' results to the block's output.
  void fetch_sums();
  void wait();

 private:
  /// The tokens and their sums, on the GPU.
  struct Batch {
    explicit Batch(const MoeBlock& block);

    ggml_context_ptr context;
    ggml_tensor* x;
    ggml_tensor* sum;
  };

  struct Buffer {
    std::byte* staging() const { return static_cast<std::byte*>(ggml_backend_buffer_get_base(pinned.get())); }
    /// A device without events gets no further work until the stream is idle.
    void record(const ggml_backend_event_ptr& event) const;

    ggml_backend_ptr stream;
    ggml_backend_event_ptr sent;
    ggml_backend_event_ptr multiplied;
    ggml_backend_buffer_ptr pinned;
    ggml_gallocr_ptr on_gpu;
    std::unique_ptr<LoadGraph> load;
  };

  void open(Buffer& buffer) const;
  void multiply(ggml_backend_t stream, const LoadGraph& load) const;
  Buffer& buffer_of(std::size_t load) { return buffers_.at(load % kBuffersForLoads); }

  ggml_backend_dev_t device_;
  std::array<Buffer, kBuffersForLoads> buffers_;
  ggml_backend_buffer_ptr batch_memory_;

  const MoeBlock* block_ = nullptr;
  std::optional<Batch> batch_;
  std::size_t launched_ = 0;
  std::unique_ptr<LoadGraph> next_;
};

}  // namespace symfuse::llama
