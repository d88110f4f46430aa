#include "job/node_kernels.h"

#include <dlfcn.h>

#include <stdexcept>

#include <fmt/core.h>

namespace symfuse::llama {
namespace {

void* checked(void* found) {
  if (found == nullptr) throw std::runtime_error(::dlerror());  // NOLINT(concurrency-mt-unsafe): it is per thread.
  return found;
}

}  // namespace

NodeKernels& load_kernels(const KernelFiles& files) {
  // The back end links no ggml, and finds libggml-base among what the CPU library brings with it.
  void* const ggml = checked(::dlopen(files.ggml.c_str(), RTLD_LAZY | RTLD_GLOBAL));
  void* const backend = checked(::dlopen(files.backend.c_str(), RTLD_LAZY));
  auto* const make = reinterpret_cast<MakeKernels*>(checked(::dlsym(backend, "symfuse_llama_kernels")));
  NodeKernels* const kernels = make(ggml, files.ggml.c_str());
  if (kernels == nullptr)
    throw std::runtime_error(fmt::format("{} cannot use {}", files.backend.native(), files.ggml.native()));
  return *kernels;
}

}  // namespace symfuse::llama
