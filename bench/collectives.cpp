// The collectives beside Open MPI's, and the all-gather beside memcpy.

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
  measure(world, {"all-gather, 64 MiB per PE, copy engine", "us", engine, {{mpi}, {copy}}});
  measure(world, {"all_gather, 64 MiB per PE, symmetric memory",
                  "us",
                  repeated("symfuse", kCalls, [&] { world.all_gather(symmetric, mine); }),
                  {{mpi}}});
  measure(world, {"all_gather, 64 MiB per PE, ordinary memory",
                  "us",
                  repeated("symfuse", kCalls,
                           [&] {
                             world.all_gather({all, {total}}, {all + first, {kCount}});
                           }),
                  {{mpi}}});
}

void small_and_medium(const Team& world) {
  constexpr int kMiBOfFloats = 1 << 18;
  const Buffer input = Buffer::random(DType::kFloat32, kMiBOfFloats, world.pe());
  const Buffer output = Buffer::random(DType::kFloat32, kMiBOfFloats, 0);
  const float* const in = input.data<float>();
  float* const out = output.data<float>();
  const auto compare = [&](const std::string& name, int calls, const auto& ours, const auto& theirs) {
    measure(world, {name, "us", repeated("symfuse", calls, ours), {{repeated("Open MPI", calls, theirs)}}});
  };
  const auto all_reduce = [&](const std::string& size, int count, int calls) {
    compare(
        "all_reduce, fp32, " + size, calls,
        [&] {
          world.all_reduce({out, {count}}, {in, {count}});
        },
        [&] { MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); });
  };
  compare(
      "barrier", 20000, [&] { world.barrier(); }, [] { MPI_Barrier(MPI_COMM_WORLD); });
  all_reduce("8 bytes", 2, 20000);
  all_reduce("16 KiB", 4096, 2000);
  all_reduce("1 MiB", kMiBOfFloats, 100);

  const int part = kMiBOfFloats / world.size();
  const int whole = part * world.size();
  compare(
      "reduce_scatter, fp32, 1 MiB", 100,
      [&] {
        world.reduce_scatter({out, {part}}, {in, {whole}});
      },
      [&] { MPI_Reduce_scatter_block(in, out, part, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); });
  compare(
      "reduce, fp32, 1 MiB", 100,
      [&] {
        world.reduce({out, {whole}}, {in, {whole}}, 0);
      },
      [&] { MPI_Reduce(in, out, whole, MPI_FLOAT, MPI_SUM, 0, MPI_COMM_WORLD); });
  compare(
      "all_to_all, 1 MiB", 100,
      [&] {
        world.all_to_all({out, {whole}}, {in, {whole}});
      },
      [&] { MPI_Alltoall(in, part, MPI_FLOAT, out, part, MPI_FLOAT, MPI_COMM_WORLD); });
  compare(
      "broadcast, 1 MiB", 100,
      [&] {
        world.broadcast({out, {whole}}, 0);
      },
      [&] { MPI_Bcast(out, whole, MPI_FLOAT, 0, MPI_COMM_WORLD); });
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return run_under_mpi([&](const Team& world) {
    if (wanted(argc, argv, "large")) all_gather(world);
    if (wanted(argc, argv, "small")) small_and_medium(world);
  });
}
