#include "job/worker.h"

#include <csignal>
#include <cstdlib>

#include "job/heartbeat.h"
#include "job/model_shard.h"
#include "job/variables.h"

namespace symfuse::llama {
namespace {

/// `leader` is the id of PE 0's process, if that has started this worker. It may end before it has joined.
Team join(const char* leader) {
  if (leader == nullptr) return init();
  const auto joined = std::make_shared<bool>(false);
  Team world = init({.interrupted = [joined, pid = std::stoi(leader)] { return !*joined && ::kill(pid, 0) != 0; }});
  *joined = true;
  return world;
}

/// PE 0 says no goodbye, since llama.cpp's programs end in many ways. Between two orders, any of them is a good one.
std::optional<Order> next_order(ModelShard& shard, bool is_leaders_child) {
  Order order;
  try {
    shard.announce(order);
  } catch (const Error& error) {
    // PE 0's children share its standard error, where it reports a failure itself.
    if (is_leaders_child || (error.code() == ErrorCode::kPeerLost && error.pe() == 0)) return std::nullopt;
    throw;
  }
  return order;
}

}  // namespace

void work(const std::optional<KernelFiles>& files) {
  const char* const leader = std::getenv(kLeaderVariable);
  const bool is_leaders_child = leader != nullptr;
  const Team world = join(leader);
  Heartbeat heartbeat(world);
  const std::jthread beating = start_ticking([&] {
    try {
      // PE 0's children have no link that could be cut, and wait for a program that Ctrl-Z has stopped.
      if (heartbeat.beat()[0].silence >= heartbeat.limit() && !is_leaders_child)
        world.abort(describe_silence(0, heartbeat.limit()));
    } catch (const Error&) {
      // The job has failed, and the main thread has the same error.
    }
  });
  // OpenMP counts the cores as it loads, so that comes after this PE has moved to its own.
  NodeKernels* const kernels = files ? &load_kernels(*files) : nullptr;
  ModelShard shard(world, kernels);
  while (const std::optional<Order> order = next_order(shard, is_leaders_child)) {
    try {
      std::visit([&](const auto& each) { shard.execute(each); }, *order);
    } catch (const Error&) {
      // PE 0 has the same error, and reports it. If it has failed the job, waiting for the next order says so.
    } catch (const std::exception& error) {
      world.abort(error.what());
    }
  }
}

}  // namespace symfuse::llama
