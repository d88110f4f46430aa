#include "distance.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace bench {
namespace {

/// Two players take turns to count `passes` up from 0. Returns the median round trip of several bursts, since the first
/// waits for the other player to start and any may be interrupted.
double rally(int& passes, int player) {
  constexpr int kBursts = 7;
  constexpr int kTrips = 50;
  const std::atomic_ref count(passes);
  Samples bursts;
  for (int burst = 0, next = player; burst < kBursts; ++burst) {
    const auto start = std::chrono::steady_clock::now();
    for (int trip = 0; trip < kTrips; ++trip, next += 2) {
      while (count.load(std::memory_order_relaxed) != next) continue;
      count.store(next + 1, std::memory_order_relaxed);
    }
    bursts.push_back(symfuse::Seconds(std::chrono::steady_clock::now() - start).count() / kTrips);
  }
  return quantile(bursts, 0.5);
}

}  // namespace

CorePair first_two_cores() {
  const int cores = symfuse::machine_info().cores;
  if (cores < 2) throw std::runtime_error("this needs 2 cores, and has " + std::to_string(cores));
  const std::vector<symfuse::CoreShare> shares = symfuse::machine_info(std::min(cores, symfuse::kMaxPes)).shares;
  // Where cores differ in their hardware threads, a large one can be the share of two PEs.
  const auto second = std::ranges::find_if(shares, [&](const auto& share) { return share.cpus != shares[0].cpus; });
  return {std::stoi(shares[0].cpus), std::stoi(second->cpus)};
}

void run_on(std::span<const int> cpus) {
  cpu_set_t set{};
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  if (::sched_setaffinity(0, sizeof set, &set) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot run on CPU " + std::to_string(cpus[0]));
}

double round_trip(const CorePair& cores) {
  struct alignas(128) {
    int passes = 0;
  } line;
  run_on({&cores[1], 1});  // The new thread inherits this core.
  const std::jthread echo([&] {
    while (std::atomic_ref(line.passes).load() == 0) std::this_thread::yield();  // Lets its parent leave the core.
    rally(line.passes, 1);
  });
  run_on({&cores[0], 1});
  return rally(line.passes, 0);
}

double round_trip(const symfuse::Team& world, const symfuse::Symmetric<int>& line) {
  line[0] = 0;
  world.barrier();
  double seconds = world.pe() < 2 ? rally(*world.peer_pointer(line, 0), world.pe()) : 0;
  world.broadcast({&seconds, {1}}, 0);
  return seconds;
}

double seek_rarer_distance(const symfuse::Team& world, const symfuse::Symmetric<int>& line, const Samples& earlier,
                           int naps) {
  const bool wants_distant = 2 * std::ranges::count_if(earlier, are_distant) < std::ssize(earlier);
  for (int nap = 1;; ++nap) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    const double seconds = round_trip(world, line);
    if (are_distant(seconds) == wants_distant || nap == naps) return seconds;
  }
}

void print_by_distance(const Comparison& all) {
  constexpr std::size_t kFewestRounds = 3;
  for (const bool distant : {false, true}) {
    Comparison some = all;
    for (Samples* samples : {&some.ours, &some.theirs, &some.round_trips}) samples->clear();
    for (std::size_t round = 0; round < all.round_trips.size(); ++round) {
      if (are_distant(all.round_trips[round]) != distant) continue;
      some.ours.push_back(all.ours[round]);
      some.theirs.push_back(all.theirs[round]);
      some.round_trips.push_back(all.round_trips[round]);
    }
    if (some.ours.size() >= std::min(kFewestRounds, (all.ours.size() + 1) / 2) && !some.ours.empty()) some.print();
  }
}

}  // namespace bench
