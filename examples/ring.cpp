// Each PE sends an array to the next, with a signal that says when it has arrived.
//
//     symfuse run -n 4 ./ring

#include <cstdint>
#include <cstdio>
#include <vector>

#include <symfuse/symfuse.h>

int main() try {
  const symfuse::Team world = symfuse::init();
  const auto inbox = world.alloc<int>(1000);
  const auto arrived = world.alloc<std::uint64_t>(1);

  const std::vector<int> mine(1000, world.pe());
  world.put_signal(inbox, mine, arrived, 1, symfuse::SignalOp::kSet, (world.pe() + 1) % world.size());
  world.wait_until(arrived, symfuse::Compare::kEqual, 1);

  std::printf("PE %d received %d\n", world.pe(), inbox[999]);
  world.close();
} catch (const symfuse::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
