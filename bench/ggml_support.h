#pragma once

// What the benchmarks of ggml's operators share.

#include <ggml-cpp.h>

#include "harness.h"

namespace bench {

/// Gives ggml this PE's cores. Throws unless the ggml that was loaded has the instruction set of our kernels.
void configure_ggml(const symfuse::Team& world);

/// By one of our names for it.
ggml_type type_named(const std::string& format);

/// For descriptions of that many tensors and graphs, without their data.
ggml_context_ptr new_context(int64_t tensors = 64, int64_t graphs = 1);

void use_huge_pages(ggml_backend_buffer_t buffer);

/// The CPU's back end, with a pool of its own.
class GgmlCpu {
 public:
  explicit GgmlCpu(int threads);

  ggml_backend_t get() const { return backend_.get(); }
  void compute(ggml_cgraph* graph) const;

 private:
  std::shared_ptr<ggml_threadpool> pool_;
  ggml_backend_ptr backend_;
};

}  // namespace bench
