#include "ggml_support.h"

#include <ggml-cpu.h>
#include <strings.h>

#include <iostream>
#include <stdexcept>

namespace bench {
namespace {

std::string ggml_isa() {
  if (ggml_cpu_has_avx512_vnni() != 0) return "avx512";
  if (ggml_cpu_has_avx_vnni() != 0) return "avxvnni";
  if (ggml_cpu_has_avx2() != 0) return "avx2";
  return ggml_cpu_has_neon() != 0 ? "neon" : "portable";
}

}  // namespace

void configure_ggml(const symfuse::Team& world) {
  configure_openmp(world);
  const auto log = [](ggml_log_level level, const char* text, void* /*context*/) {
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
  };
  ggml_log_set(log, nullptr);
  const std::string ours(world.isa());
  const std::string theirs = ggml_isa();
  if (ours.starts_with(theirs) || (ours == "amx" && theirs == "avx512")) return;
  throw std::runtime_error("our kernels are " + ours + " and ggml's are " + theirs +
                           ": run this through scripts/bench.sh, and remove build-ggml if another CPU made it");
}

ggml_type type_named(const std::string& format) {
  for (int id = 0; id < GGML_TYPE_COUNT; ++id) {
    const char* const name = ggml_type_name(static_cast<ggml_type>(id));
    if (name != nullptr && ::strcasecmp(name, format.c_str()) == 0) return static_cast<ggml_type>(id);
  }
  throw std::invalid_argument("ggml has no type " + format);
}

ggml_context_ptr new_context(int64_t tensors, int64_t graphs) {
  return ggml_context_ptr(
      ggml_init({tensors * ggml_tensor_overhead() + graphs * ggml_graph_overhead(), nullptr, true}));
}

void use_huge_pages(ggml_backend_buffer_t buffer) {
  if (buffer == nullptr) throw std::bad_alloc();
  advise_huge_pages(ggml_backend_buffer_get_base(buffer), ggml_backend_buffer_get_size(buffer));
}

GgmlCpu::GgmlCpu(int threads) : backend_(ggml_backend_cpu_init()) {
  ggml_threadpool_params options = ggml_threadpool_params_default(threads);
  pool_.reset(ggml_threadpool_new(&options), ggml_threadpool_free);
  ggml_backend_cpu_set_n_threads(get(), threads);
  ggml_backend_cpu_set_threadpool(get(), pool_.get());
}

void GgmlCpu::compute(ggml_cgraph* graph) const {
  if (ggml_backend_graph_compute(get(), graph) != GGML_STATUS_SUCCESS)
    throw std::runtime_error("ggml failed to compute");
}

}  // namespace bench
