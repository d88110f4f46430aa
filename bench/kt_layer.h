#pragma once

#include <sys/types.h>

#include <span>
#include <string>
#include <vector>

#include "workload.h"

namespace bench {

/// kt-kernel's layer for GGUF experts. It is a Python module, so it runs in a process of its own: the command in
/// BENCH_KT_KERNEL, which run.py sets. Its workers spin long after a call, so that process is stopped between samples.
class KtLayer {
 public:
  /// Its caller spins too. With no core to spare for that, a shorter call would measure the scheduler.
  static constexpr int64_t kFewestTokens = 32;

  /// Whether it is installed, and has this format and instruction set.
  static bool can_run(const symfuse::Team& world, const std::string& format);

  KtLayer(const symfuse::Team& world, const MoeShape& shape, const Experts& experts, int64_t most_tokens);
  KtLayer(const KtLayer&) = delete;
  KtLayer& operator=(const KtLayer&) = delete;
  ~KtLayer();

  /// Sets the tokens of later calls, which are fp32. Returns the first one's output.
  std::vector<float> start_batch(const Batch& batch) const;

  /// As `with_new_routes`, for the batch that was started last.
  Contender with_new_routes(const Batch& batch, int calls) const;

 private:
  void send(std::span<const std::byte> message) const;
  /// Makes the calls whose routes these are, and stops the process.
  std::vector<float> run(std::span<const std::byte> expert_ids) const;

  int64_t hidden_;
  int socket_ = -1;
  pid_t process_ = -1;
};

}  // namespace bench
