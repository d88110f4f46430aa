#include "job/worker.h"

#include <csignal>
#include <cstdlib>

#include "job/share.h"

namespace symfuse::llama {
namespace {

Team join() {
  const char* const leader = std::getenv(kLeaderVariable);
  if (leader == nullptr) return init();
  const auto joined = std::make_shared<bool>(false);
  Team world = init({.interrupted = [joined, pid = std::stoi(leader)] { return !*joined && ::kill(pid, 0) != 0; }});
  *joined = true;
  return world;
}

/// PE 0 says no goodbye, since llama.cpp's programs end in many ways. Between two orders, any of them is a good one.
std::optional<Order> next_order(const Share& share) {
  Order order;
  try {
    share.announce(order);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kPeerLost && error.pe() == 0) return std::nullopt;
    throw;
  }
  return order;
}

}  // namespace

void work() {
  Share share(join());
  while (const std::optional<Order> order = next_order(share)) {
    try {
      std::visit([&](const auto& each) { share.obey(each); }, *order);
    } catch (const Error&) {
      // PE 0 has the same error, and reports it. If it has failed the job, waiting for the next order says so.
    } catch (const std::exception& error) {
      share.world().abort(error.what());
    }
  }
}

}  // namespace symfuse::llama
