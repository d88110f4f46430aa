// The collectives beside oneCCL's, and beside those of Intel MPI, on which it runs.

#include <oneapi/ccl.hpp>

#include "mpi_job.h"

namespace bench {
namespace {

ccl::communicator join(const symfuse::Team& world) {
  const auto main = world.pe() == 0 ? ccl::create_main_kvs() : nullptr;
  ccl::kvs::address_type address = main ? main->get_address() : ccl::kvs::address_type{};
  MPI_Bcast(address.data(), address.size(), MPI_BYTE, 0, MPI_COMM_WORLD);
  return ccl::create_communicator(world.size(), world.pe(), main ? main : ccl::create_kvs(address));
}

ccl::event start(const ccl::communicator& team, Operation operation, const Operands& operands) {
  const auto [in, out, count, part] = operands;
  switch (operation) {
    case Operation::kAllReduce:
      return ccl::allreduce(in, out, count, ccl::reduction::sum, team);
    case Operation::kReduceScatter:
      return ccl::reduce_scatter(in, out, part, ccl::reduction::sum, team);
    case Operation::kReduce:
      return ccl::reduce(in, out, count, ccl::reduction::sum, 0, team);
    case Operation::kAllGather:
      return ccl::allgather(in, out, count, team);
    case Operation::kAllToAll:
      return ccl::alltoall(in, out, part, team);
    case Operation::kBroadcast:
      return ccl::broadcast(out, count, 0, team);
    default:
      return ccl::barrier(team);
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return run_under_mpi([&](const symfuse::Team& world) {
    sweep_collectives(world, mpi_library("Intel MPI", world.size()), "", {argv + 1, argv + argc});
    ccl::init();
    const ccl::communicator team = join(world);
    const auto call = [&](Operation operation, const Operands& operands) { start(team, operation, operands).wait(); };
    sweep_collectives(world, {"oneCCL", call}, "", {argv + 1, argv + argc});
  });
}
