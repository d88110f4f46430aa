// A program with OpenMP threads, which prints where they run. test_placement.py builds it.

#include <sched.h>

#include <cstdio>
#include <set>
#include <string>
#include <vector>

#include <symfuse/symfuse.h>

namespace {

std::string own_cpus() {
  cpu_set_t cpus;
  ::sched_getaffinity(0, sizeof cpus, &cpus);
  std::string list;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &cpus)) list += " " + std::to_string(cpu);
  }
  return list;
}

}  // namespace

int main() {
#pragma omp parallel num_threads(2)
  ::sched_yield();  // LLVM's runtime binds no thread before the first region.

  const int cores = symfuse::machine_info().cores;
  symfuse::Team world = symfuse::init({.threads = 3});
  const std::string first_job = own_cpus();
  const int own_cores = symfuse::machine_info().cores;

  std::set<std::string> lent;
  symfuse::use_threads(world, [&](int threads, const std::function<void()>& body) {
#pragma omp parallel num_threads(threads)
    {
      body();
#pragma omp critical
      lent.insert(own_cpus());
    }
  });
  constexpr std::int64_t kRows = 256;
  constexpr std::int64_t kColumns = 4096;
  const std::vector<float> scores(kRows * kColumns);
  std::vector<float> values(kRows);
  std::vector<std::int32_t> indices(kRows);
  symfuse::topk({values.data(), {kRows, 1}}, {indices.data(), {kRows, 1}}, {scores.data(), {kRows, kColumns}}, 1,
                {.team = world});
  std::string all_lent;
  for (const std::string& cpus : lent) all_lent += (all_lent.empty() ? "" : " or") + cpus;

  symfuse::Team alone = symfuse::init({.pes = 1});
  std::printf("PE %d has %d cores:%s; lent threads:%s; second job:%s\n", world.pe(), own_cores, first_job.c_str(),
              all_lent.c_str(), own_cpus().c_str());
  alone.close();
  world.close();
  return symfuse::machine_info().cores == cores ? 0 : 1;
}
