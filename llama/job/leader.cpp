#include "job/leader.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "job/start.h"

namespace symfuse::llama {
namespace {

// llama.cpp may free a model while the process ends, so none of these is ever destroyed.
constinit std::mutex turns;
constinit Leader* the_leader = nullptr;
constinit bool has_ended = false;
constinit pid_t leaders_process = 0;

/// The workers see PE 0 leave, and each PE writes its trace.
void end_job() {
  if (::getpid() != leaders_process) return;             // A forked child has no watchdog thread to wait for.
  const std::unique_lock turn(turns, std::try_to_lock);  // A signal handler may call `exit` in the middle of a call.
  if (!turn) return;
  delete the_leader;
  has_ended = true;
}

/// Over a network the exchanges of a call take about as long as a thread needs to read 2 MiB, and 8 fill the memory's
/// bandwidth on a small host.
int64_t least_bytes_to_send(int threads) { return std::min(threads, 8) * (int64_t{2} << 20); }

}  // namespace

Leader::Turn::Turn(int threads) : lock_(turns) {
  if (has_ended) throw std::runtime_error("the process is ending");
  if (the_leader == nullptr) {
    const KernelFiles files = find_kernel_files();
    NodeKernels& kernels = load_kernels(files);
    the_leader = new Leader(start_job(files), kernels);
    leaders_process = ::getpid();
    std::atexit(end_job);
  }
  leader_ = the_leader;
  leader_->threads_ = threads > 0 ? threads : leader_->world().threads();
  leader_->kernels_.set_threads(leader_->threads_);
}

bool Leader::is_worth_slicing(int64_t bytes) const {
  return !shard_.spans_hosts() || bytes >= least_bytes_to_send(world().threads());
}

void Leader::fuse(const Fuse& layer, const Biases& biases, const Factors& factors) {
  if (const auto known = fused_.find(layer.down.id); known != fused_.end() && known->second == layer) return;
  attachment().put(factors[0], factors[1], factors[2]);
  give(layer, biases);
  fused_.insert_or_assign(layer.down.id, layer);
}

void Leader::drop(Id id) {
  fused_.erase(id);
  shard_.execute(Drop{id});  // First, so that this PE's memory is free even if the job has failed.
  give(Drop{id});
}

void tidy_up(const std::function<void(Leader&)>& step) noexcept {
  try {
    step(*Leader::Turn());
  } catch (const std::exception&) {
  }
}

}  // namespace symfuse::llama
