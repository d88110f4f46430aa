#include "harness.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <iostream>
#include <random>
#include <thread>

#include <nlohmann/json.hpp>
#include <omp.h>

#include "distance.h"

namespace bench {
namespace {

using Clock = std::chrono::steady_clock;

double sample_rate(const symfuse::Team& world, const Contender& contender) {
  // Lets the last contender's threads stop spinning.
  if (world.threads() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(30));
  world.barrier();
  const Clock::time_point start = Clock::now();
  const double work = contender.run();
  double seconds = symfuse::Seconds(Clock::now() - start).count();
  world.all_reduce({&seconds, {1}}, {&seconds, {1}}, {symfuse::ReduceOp::kMax});
  return work / seconds;
}

/// Binds the calling thread to the `index`-th CPU that it may use, if the PE has one for each of its threads.
void take_core(const symfuse::Team& world, int index) {
  cpu_set_t cpus;
  if (::sched_getaffinity(0, sizeof cpus, &cpus) != 0 || CPU_COUNT(&cpus) != world.threads()) return;
  for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &cpus) && seen++ != index) CPU_CLR(cpu, &cpus);
  }
  ::sched_setaffinity(0, sizeof cpus, &cpus);
}

template <class T>
void fill_normal(T* data, int64_t count, std::uint64_t seed, float deviation) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  constexpr int64_t kPeriod = 4000037;  // Gigabytes of weights repeat a prime number of values.
  for (int64_t i = 0; i < count; ++i) data[i] = i < kPeriod ? static_cast<T>(normal(random)) : data[i - kPeriod];
}

}  // namespace

Buffer::Buffer(int64_t bytes) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const std::size_t padded = (bytes / kHugePage + 1) * kHugePage;
  data_.reset(std::aligned_alloc(kHugePage, padded), std::free);
  if (!data_) throw std::bad_alloc();
  advise_huge_pages(data_.get(), padded);
  std::memset(data_.get(), 1, padded);  // Pages that were never written all read from one page of zeros.
}

Buffer Buffer::random(symfuse::DType type, int64_t count, std::uint64_t seed, float deviation) {
  using symfuse::DType;
  Buffer buffer(count * size_of(type) + 8);
  if (type == DType::kFloat32) {
    fill_normal(buffer.data<float>(), count, seed, deviation);
  } else if (type == DType::kFloat16) {
    fill_normal(buffer.data<symfuse::Float16>(), count, seed, deviation);
  } else if (type == DType::kBFloat16) {
    fill_normal(buffer.data<symfuse::BFloat16>(), count, seed, deviation);
  } else {
    std::generate_n(buffer.data<std::uint64_t>(), count * size_of(type) / 8 + 1, std::mt19937_64(seed));
  }
  return buffer;
}

void advise_huge_pages(void* data, std::size_t bytes) {
  const std::size_t into_page = reinterpret_cast<std::uintptr_t>(data) % ::getpagesize();
  ::madvise(static_cast<std::byte*>(data) - into_page, bytes + into_page, MADV_HUGEPAGE);
}

void configure_openmp(const symfuse::Team& world) {
  omp_set_num_threads(world.threads());
  // A thread that is free to move often wakes on its caller's core, and the two then share it for milliseconds.
#pragma omp parallel
  if (omp_get_thread_num() > 0) take_core(world, omp_get_thread_num());
}

double quantile(Samples values, double fraction) {
  std::sort(values.begin(), values.end());
  return values[static_cast<std::size_t>(fraction * static_cast<double>(values.size() - 1))];
}

int rounds() {
  const char* text = std::getenv("BENCH_ROUNDS");
  return text != nullptr ? std::max(1, std::stoi(text)) : 21;
}

std::vector<Samples> take_turns(std::size_t contenders, int rounds, const std::function<double(std::size_t)>& sample) {
  std::vector<Samples> samples(contenders);
  for (int round = -1; round < rounds; ++round) {
    for (std::size_t turn = 0; turn < contenders; ++turn) {
      const std::size_t i = round % 2 == 0 ? turn : contenders - 1 - turn;
      const double value = sample(i);
      if (round >= 0) samples[i].push_back(value);
    }
  }
  return samples;
}

void Comparison::print() const {
  const auto shown = [&](const Samples& rates) {
    return unit == "us" ? 1e6 / quantile(rates, 0.5) : quantile(rates, 0.5);
  };
  Samples ratios(ours.size());
  std::transform(ours.begin(), ours.end(), theirs.begin(), ratios.begin(), std::divides());
  nlohmann::ordered_json line = {{"case", name},
                                 {"pes", pes},
                                 {"threads", threads},
                                 {"isa", isa},
                                 {"unit", unit},
                                 {"ours", shown(ours)},
                                 {"peer", peer},
                                 {"theirs", shown(theirs)},
                                 {"ratio", quantile(ratios, 0.5)},
                                 {"quartiles", {quantile(ratios, 0.25), quantile(ratios, 0.75)}}};
  if (!round_trips.empty()) {
    const double round_trip = quantile(round_trips, 0.5);
    line.update({{"cores", are_distant(round_trip) ? "distant" : "near"},
                 {"round_trip_ns", 1e9 * round_trip},
                 {"rounds", ratios.size()}});
  }
  std::cout << line << '\n' << std::flush;
}

void measure(const symfuse::Team& world, const Case& contest) {
  std::vector<const Contender*> contenders = {&contest.ours};
  for (const Peers& peers : contest.comparisons) {
    for (const Contender& peer : peers) contenders.push_back(&peer);
  }
  const auto line = world.alloc<int>(1);
  Samples round_trips;
  std::size_t samples = 0;
  const auto sample = [&](std::size_t i) {
    if (contest.by_distance && samples++ % contenders.size() == 0)
      round_trips.push_back(seek_rarer_distance(world, line, round_trips, 50));
    return sample_rate(world, *contenders[i]);
  };
  const std::vector<Samples> rates = take_turns(contenders.size(), (contest.by_distance ? 2 : 1) * rounds(), sample);
  if (contest.by_distance) round_trips.erase(round_trips.begin());  // The warm-up's.
  if (world.pe() != 0) return;

  auto first = rates.begin() + 1;
  for (const Peers& peers : contest.comparisons) {
    if (peers.empty()) continue;
    const auto last = first + std::ssize(peers);
    const auto best =
        std::max_element(first, last, [](auto& a, auto& b) { return quantile(a, 0.5) < quantile(b, 0.5); });
    const Comparison comparison{contest.name,
                                contest.unit,
                                world.size(),
                                world.threads(),
                                std::string(world.isa()),
                                rates[0],
                                contenders[best - rates.begin()]->name,
                                *best,
                                round_trips};
    contest.by_distance ? print_by_distance(comparison) : comparison.print();
    first = last;
  }
}

int guarded(const std::function<void()>& body) {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

bool wanted(int argc, char** argv, const std::string& group) {
  return argc == 1 || std::find(argv + 1, argv + argc, group) != argv + argc;
}

}  // namespace bench
