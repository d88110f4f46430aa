#include "distance.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <numeric>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace bench {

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
  // The median of several bursts, since the first waits for a thread to start and any may be interrupted.
  constexpr int kBursts = 9;
  constexpr int kTrips = 200;
  struct alignas(128) Line {
    std::atomic<int> passes{0};
  } line;
  const auto await = [&](int passes) {
    while (line.passes.load(std::memory_order_relaxed) != passes) continue;
  };
  const auto pass_on = [&](int passes) { line.passes.store(passes + 1, std::memory_order_relaxed); };

  run_on({&cores[1], 1});  // The new thread inherits this core.
  const std::jthread echo([&] {
    for (int passes = 1; passes < 2 * kBursts * kTrips; passes += 2) {
      while (passes == 1 && line.passes.load() == 0) std::this_thread::yield();  // Lets its parent leave the core.
      await(passes);
      pass_on(passes);
    }
  });
  run_on({&cores[0], 1});
  Samples bursts;
  for (int burst = 0, passes = 0; burst < kBursts; ++burst) {
    const auto start = std::chrono::steady_clock::now();
    for (int trip = 0; trip < kTrips; ++trip, passes += 2) {
      pass_on(passes);
      await(passes + 2);
    }
    bursts.push_back(symfuse::Seconds(std::chrono::steady_clock::now() - start).count() / kTrips);
  }
  return quantile(bursts, 0.5);
}

std::vector<std::vector<std::size_t>> group_by_distance(const Samples& round_trips) {
  constexpr std::size_t kFewestRounds = 3;
  constexpr double kGap = 1.25;  // Noise spreads the trips of one state further than this, but leaves no such gap.
  std::vector<std::size_t> order(round_trips.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t round) { return round_trips[round]; });
  std::vector<std::vector<std::size_t>> groups(1);
  for (std::size_t i = 0; i < order.size(); ++i) {
    const bool can_cut = groups.back().size() >= kFewestRounds && i + kFewestRounds <= order.size();
    if (can_cut && round_trips[order[i]] > kGap * round_trips[order[i - 1]]) groups.emplace_back();
    groups.back().push_back(order[i]);
  }
  return groups;
}

}  // namespace bench
