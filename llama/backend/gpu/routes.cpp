#include "backend/gpu/routes.h"

#include <algorithm>

#include "backend/tensors.h"
#include "job/arrays.h"

namespace symfuse::llama {

std::vector<Expert> busiest_experts(const MoeBlock& block) {
  const Array ids = array_of(block.ids);
  const Array weights = array_of(block.weights);
  std::vector<Expert> experts(block.stacks[0]->ne[2]);
  for (std::int32_t token = 0; token < ids.sizes[1]; ++token) {
    for (int64_t slot = 0; slot < block.slots; ++slot) {
      const std::int32_t id = expert_at(ids, token, slot, std::ssize(experts));
      if (id < 0) continue;
      experts[id].id = id;
      experts[id].slots.push_back({token, weight_at(weights, token, slot)});
    }
  }
  std::erase_if(experts, [](const Expert& expert) { return expert.slots.empty(); });
  std::ranges::stable_sort(experts, std::greater(), [](const Expert& expert) { return expert.slots.size(); });
  return experts;
}

}  // namespace symfuse::llama
