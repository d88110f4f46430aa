#pragma once

#include <vector>

#include "moe/inputs.h"

namespace symfuse::cli {

/// One matrix of every PE's experts, for any PE to read. A sliced layer needs rows of experts that other PEs made or
/// read, perhaps on other hosts.
class SharedExperts {
 public:
  /// Collective. Moves the arrays of `mine` into symmetric memory, where it goes on using them.
  SharedExperts(Team world, MoeInputs::Matrices& mine);

  /// The matrix of the expert with this id in the whole job. It is valid until the next call.
  Weight fetch(int64_t expert);

 private:
  /// One of the arrays that make up the matrices.
  struct Stack {
    Array MoeInputs::Matrices::*member;
    std::shared_ptr<Symmetric<std::byte>> memory;
  };

  Team world_;
  int64_t experts_per_pe_;
  std::vector<Stack> stacks_;
  MoeInputs::Matrices fetched_;  ///< A stack of one.
};

}  // namespace symfuse::cli
