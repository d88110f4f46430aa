#include "backend/ggml_kernels.h"

#include <dlfcn.h>
#include <ggml-backend-impl.h>
#include <ggml-cpp.h>
#include <gnu/libc-version.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include <omp.h>

#include <symfuse/threads.h>

#include "backend/tensors.h"

namespace symfuse::llama {
namespace {

ggml_tensor* make_tensor(ggml_context* context, const Operand& operand) {
  if (operand.ggml_type == Operand::kAbsent) return nullptr;
  const Array& array = operand.array;
  ggml_tensor* const tensor =
      ggml_new_tensor(context, static_cast<ggml_type>(operand.ggml_type), 4, array.sizes.data());
  std::ranges::copy(array.strides, tensor->nb);
  tensor->data = reinterpret_cast<void*>(array.data);
  tensor->name[0] = '-';  // Or ggml would take the time to print one.
  return tensor;
}

class GgmlKernels final : public NodeKernels {
 public:
  GgmlKernels(ggml_backend_reg_t cpu, const char* path)
      : backend_(ggml_backend_dev_init(ggml_backend_reg_dev_get(cpu, 0), nullptr)),
        set_threads_(reinterpret_cast<ggml_backend_set_n_threads_t>(
            ggml_backend_reg_get_proc_address(cpu, "ggml_backend_set_n_threads"))),
        path_(path) {}

  /// The kernels also call libm, which picks its code by its version, and by whether the CPU has FMA.
  std::uint64_t fingerprint() const override {
    std::ostringstream all;
    all << std::ifstream(path_, std::ios::binary).rdbuf() << ggml_version() << ::gnu_get_libc_version();
#ifdef __x86_64__
    all << (__builtin_cpu_supports("fma") != 0);
#endif
    return std::hash<std::string_view>()(all.view());
  }

  /// The team keeps its size, since OpenMP ends the threads that a smaller one leaves out.
  void lend_threads(const Team& team) override {
    threads_ = team.threads();
    use_threads(team, [this](int wanted, const std::function<void()>& body) {
#pragma omp parallel num_threads(threads_)
      if (omp_get_thread_num() < wanted) body();
    });
  }

  void set_threads(int threads) override { threads_ = threads; }

  std::function<void()> prepare(std::span<const Node> nodes, std::span<const Operand> operands,
                                bool is_worth_threads) override {
    const std::size_t tensors = nodes.back().first_operand + nodes.back().sources + 1 - nodes.front().first_operand;
    const std::size_t bytes = tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(tensors, false);
    const std::shared_ptr<ggml_context> context(ggml_init({bytes, nullptr, /*no_alloc=*/true}), ggml_free);
    ggml_cgraph* const graph = ggml_new_graph_custom(context.get(), tensors, false);
    ggml_tensor* last = nullptr;
    for (const Node& node : nodes) {
      ggml_tensor* const result = make_tensor(context.get(), operands[node.first_operand]);
      result->op = static_cast<ggml_op>(node.op);
      std::ranges::copy(node.parameters, result->op_params);
      for (int i = 0; i < node.sources; ++i)
        result->src[i] = i == node.chained ? last : make_tensor(context.get(), operands[node.first_operand + 1 + i]);
      ggml_build_forward_expand(graph, last = result);
    }
    return [this, context, graph, is_worth_threads] {
      set_threads_(backend_.get(), is_worth_threads ? threads_ : 1);
      const ggml_status status = ggml_backend_graph_compute(backend_.get(), graph);
      if (status != GGML_STATUS_SUCCESS) throw std::runtime_error(ggml_status_to_string(status));
    };
  }

 private:
  const ggml_backend_ptr backend_;
  const ggml_backend_set_n_threads_t set_threads_;
  const std::string path_;
  int threads_ = 1;
};

template <class Function>
std::filesystem::path file_of(Function* function) {
  Dl_info library{};
  ::dladdr(reinterpret_cast<void*>(function), &library);
  return std::filesystem::absolute(library.dli_fname);
}

}  // namespace

NodeKernels* make_ggml_kernels(void* library, const char* path) {
  auto* const cpu = reinterpret_cast<ggml_backend_reg_t (*)()>(::dlsym(library, "ggml_backend_cpu_reg"));
  if (cpu == nullptr) throw std::runtime_error(std::string(path) + " is not ggml's CPU back end");
  return new GgmlKernels(cpu(), path);
}

KernelFiles find_kernel_files() {
  const ggml_backend_device* const cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (cpu == nullptr) throw std::runtime_error("ggml's CPU back end is not loaded");
  return {file_of(make_ggml_kernels), file_of(cpu->iface.init_backend)};
}

}  // namespace symfuse::llama
