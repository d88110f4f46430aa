#pragma once

#include <span>
#include <vector>

#include "backend/moe_block.h"

namespace symfuse::llama {

/// An expert that a batch uses, and the tokens that go to it.
struct Expert {
  struct Slot {
    std::int32_t token;
    float weight;
  };

  std::int32_t id;
  std::vector<Slot> slots;
};

using Experts = std::span<const Expert>;

/// Those of the batch that lies in the block's inputs, from the busiest on.
std::vector<Expert> busiest_experts(const MoeBlock& block);

}  // namespace symfuse::llama
