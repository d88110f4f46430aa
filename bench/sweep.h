#pragma once

#include <span>

#include "harness.h"

namespace bench {

enum class Operation { kAllReduce, kReduceScatter, kReduce, kAllGather, kAllToAll, kBroadcast, kBarrier };

/// Reductions are sums, and the root is PE 0. `count` is of the input. A broadcast takes `out` for both.
struct Operands {
  const float* in;
  float* out;
  int count;
  int part;  ///< The count for each PE.
};

struct Library {
  std::string name;
  std::function<void(Operation, const Operands&)> call;
};

/// Compares each collective with the peer's, from 8 bytes to 64 MiB of input on each PE, and checks that their results
/// agree. `route` ends each one's name. `words` may pick collectives by name, and sizes as numbers of bytes.
///
/// An *unchanged* input is passed again and again, so a peer that reads it directly finds it in its own cache. A
/// *rewritten* one is written before each call and the output is read after it, as in a program. The time that this
/// takes without the calls is subtracted, and whatever a call adds to it counts.
void sweep_collectives(const symfuse::Team& world, const Library& peer, const std::string& route,
                       std::span<char* const> words);

}  // namespace bench
