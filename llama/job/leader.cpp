#include "job/leader.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include <omp.h>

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
    the_leader = new Leader(start_job());
    leaders_process = ::getpid();
    std::atexit(end_job);
  }
  leader_ = the_leader;
  leader_->threads_ = threads > 0 ? threads : leader_->world().threads();
}

Leader::Leader(const Team& world) : watchdog_(world), share_(world) {
  // The team keeps llama.cpp's size, since OpenMP ends the threads that a smaller one leaves out.
  use_threads(world, [this](int wanted, const std::function<void()>& body) {
#pragma omp parallel num_threads(threads_)
    if (omp_get_thread_num() < wanted) body();
  });
}

bool Leader::keeps_whole(int64_t bytes) const {
  return share_.spans_hosts() && bytes < least_bytes_to_send(world().threads());
}

WeightId Leader::pack(Pack order, const std::byte* rows, int64_t expert_stride) {
  order.id = next_id_++;
  if (order.layout == Layout::kDense && keeps_whole(order.outputs * order.row_bytes)) {
    order.layout = Layout::kLeaderOnly;
    share_.obey(order, rows, expert_stride);
    kept_here_.insert(order.id);
  } else {
    give(order, rows, expert_stride);
  }
  return order.id;
}

void Leader::drop(WeightId id) {
  fused_.erase(id);
  share_.obey(Drop{id});  // First, so that this PE's memory is free even if the job has failed.
  if (kept_here_.erase(id) == 0) give(Drop{id});
}

void Leader::multiply(std::span<const WeightId> ids, std::span<const TensorView> outs, const ConstTensorView& x) {
  struct Call {
    Multiply order{};
    std::array<TensorView, Multiply::kMost> outs;

    std::span<const TensorView> places() const { return std::span(outs).first(order.count); }
  } sliced, here;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    Call& call = kept_here_.contains(ids[i]) ? here : sliced;
    call.outs.at(call.order.count) = outs[i];
    call.order.ids.at(call.order.count++) = ids[i];
  }
  if (sliced.order.count > 0) give(sliced.order, sliced.places(), x);
  if (here.order.count > 0) share_.obey(here.order, here.places(), x);
}

void Leader::forward(const Fuse& layer, const Biases& biases, const Routed& call) {
  if (const auto known = fused_.find(layer.down.id); known == fused_.end() || known->second != layer) {
    give(layer, biases);
    fused_.insert_or_assign(layer.down.id, layer);
  }
  give(Forward{layer.down.id}, call);
}

}  // namespace symfuse::llama
