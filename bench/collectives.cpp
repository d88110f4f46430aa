// The collectives beside Open MPI's, and a large all-gather in place beside memcpy.

#include <algorithm>
#include <cstring>

#include "mpi_job.h"

namespace bench {
namespace {

using symfuse::DType;
using symfuse::Team;

void all_gather(const Team& world) {
  constexpr int kCount = 16 << 20;
  constexpr int kCalls = 4;
  const int64_t total = int64_t{kCount} * world.size();
  const int64_t first = int64_t{kCount} * world.pe();
  const auto symmetric = world.alloc<float>(total);
  const auto mine = symmetric.slice(first, kCount);
  const Buffer ordinary = Buffer::random(DType::kFloat32, total, world.pe());
  float* const all = ordinary.data<float>();
  std::copy_n(all, total, symmetric.begin());

  const Contender mpi = repeated(
      "Open MPI", kCalls, [&] { MPI_Allgather(MPI_IN_PLACE, 0, MPI_FLOAT, all, kCount, MPI_FLOAT, MPI_COMM_WORLD); });
  const Contender copy = repeated("memcpy of the same bytes", kCalls, [&] {
    for (int64_t other = 0; other < total; other += kCount) {
      if (other != first) std::memcpy(all + other, all + first, kCount * sizeof(float));
    }
  });
  const Contender engine = repeated("symfuse", kCalls, [&] {
    for (int step = 1; step < world.size(); ++step) world.put_async(mine, mine, (world.pe() + step) % world.size());
    world.barrier();
  });
  measure(world, {"all_gather in place, 64 MiB per PE, copy engine", "us", engine, {{mpi}, {copy}}, true});
  measure(world, {"all_gather in place, 64 MiB per PE, symmetric memory",
                  "us",
                  repeated("symfuse", kCalls, [&] { world.all_gather(symmetric, mine); }),
                  {{mpi}},
                  true});
  measure(world, {"all_gather in place, 64 MiB per PE, ordinary memory",
                  "us",
                  repeated("symfuse", kCalls,
                           [&] {
                             world.all_gather({all, {total}}, {all + first, {kCount}});
                           }),
                  {{mpi}},
                  true});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return run_under_mpi([&](const Team& world) {
    if (wanted(argc, argv, "large")) all_gather(world);
    sweep_collectives(world, mpi_library("Open MPI", world.size()), "", {argv + 1, argv + argc});
  });
}
