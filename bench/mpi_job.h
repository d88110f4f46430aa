#pragma once

#include <malloc.h>

#include <mpi.h>

#include "sweep.h"

namespace bench {

inline Library mpi_library(const std::string& name, int pes) {
  const auto call = [parts = std::vector<int>(pes)](Operation operation, const Operands& operands) mutable {
    const auto [in, out, count, part] = operands;
    switch (operation) {
      case Operation::kAllReduce:
        return MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      case Operation::kReduceScatter:
        parts.assign(parts.size(), part);  // Open MPI's variant for equal parts is slower.
        return MPI_Reduce_scatter(in, out, parts.data(), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      case Operation::kReduce:
        return MPI_Reduce(in, out, count, MPI_FLOAT, MPI_SUM, 0, MPI_COMM_WORLD);
      case Operation::kAllGather:
        return MPI_Allgather(in, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD);
      case Operation::kAllToAll:
        return MPI_Alltoall(in, part, MPI_FLOAT, out, part, MPI_FLOAT, MPI_COMM_WORLD);
      case Operation::kBroadcast:
        return MPI_Bcast(out, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
      default:
        return MPI_Barrier(MPI_COMM_WORLD);
    }
  };
  return {name, call};
}

/// Runs `body` on a job whose PEs are the ranks of `mpirun`, so that both libraries use the same processes and cores.
inline int run_under_mpi(const std::function<void(const symfuse::Team&)>& body) {
  // Open MPI allocates buffers in its reductions. It would spend most of its time on fresh pages for them.
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread has started.
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, -1);
  // NOLINTEND(concurrency-mt-unsafe)
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const auto all_gather = [](std::span<std::byte> all, std::span<const std::byte> mine) {
    const auto bytes = static_cast<int>(mine.size());
    MPI_Allgather(mine.data(), bytes, MPI_BYTE, all.data(), bytes, MPI_BYTE, MPI_COMM_WORLD);
  };
  const int status = guarded([&] {
    const symfuse::Team world = symfuse::init({.pe = rank, .pes = ranks, .all_gather = all_gather});
    body(world);
    world.close();
  });
  if (status != 0) MPI_Abort(MPI_COMM_WORLD, status);
  return MPI_Finalize();
}

}  // namespace bench
