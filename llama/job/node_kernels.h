#pragma once

#include <filesystem>
#include <functional>
#include <span>

#include <symfuse/team.h>

#include "job/plan.h"

namespace symfuse::llama {

/// ggml's CPU kernels, and the threads that they run on. The back end has the only implementation, since nothing else
/// is built against llama.cpp.
class NodeKernels {
 public:
  virtual ~NodeKernels() = default;

  /// Equal on two PEs only if they compute the same bits.
  virtual std::uint64_t fingerprint() const = 0;

  /// Has the team's operators run on the same threads, so that no two pools spin on the same cores.
  virtual void lend_threads(const Team& team) = 0;
  virtual void set_threads(int threads) = 0;

  /// The operands' addresses are this PE's own, and their sizes those of its share.
  virtual std::function<void()> prepare(std::span<const Node> nodes, std::span<const Operand> operands,
                                        bool is_worth_threads) = 0;
};

struct KernelFiles {
  std::filesystem::path backend;  ///< libggml-symfuse.so.
  std::filesystem::path ggml;     ///< libggml-cpu.so, or the variant of it that llama.cpp has chosen.
};

/// Those that this process uses. Only the back end has this function.
KernelFiles find_kernel_files();

/// Loads both, unless they are loaded. The kernels last as long as the process.
NodeKernels& load_kernels(const KernelFiles& files);

/// The back end's function `symfuse_llama_kernels`. If the library does not fit, it says why and returns null.
using MakeKernels = NodeKernels*(void* ggml_library, const char* its_path);

}  // namespace symfuse::llama
