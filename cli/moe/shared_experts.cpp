#include "moe/shared_experts.h"

#include <algorithm>
#include <utility>

namespace symfuse::cli {

SharedExperts::SharedExperts(Team world, MoeInputs::Matrices& mine)
    : world_(std::move(world)), experts_per_pe_(mine.data.view().size(0)) {
  using Matrices = MoeInputs::Matrices;
  for (const auto member : {&Matrices::data, &Matrices::scales, &Matrices::global_scale}) {
    Array& array = mine.*member;
    if (array.view().rank() == 0) continue;
    const auto memory = std::make_shared<Symmetric<std::byte>>(world_.alloc<std::byte>(std::ssize(array.bytes())));
    std::ranges::copy(array.bytes(), memory->data());
    array = Array(array.dtype(), array.view().shape(), {memory, memory->data()});
    stacks_.push_back({member, memory});
  }
  fetched_ = mine;
  world_.barrier();
}

Weight SharedExperts::fetch(int64_t expert) {
  const auto owner = static_cast<int>(expert / experts_per_pe_);
  for (const auto& [member, memory] : stacks_) {
    Array& array = fetched_.*member;
    const DType type = array.dtype();
    Dims shape = array.view().shape();
    shape[0] = 1;
    const int64_t bytes = bytes_of(type, shape);
    const auto source = memory->slice(expert % experts_per_pe_ * bytes, bytes);
    // In place where the owner's memory is mapped, since the layer then touches only the rows that it keeps.
    if (std::byte* const mapped = world_.peer_pointer(source, owner)) {
      array = Array(type, shape, {memory, mapped});
    } else {
      array = Array(type, shape);
      world_.get(array.bytes(), source, owner);
    }
  }
  return fetched_.weight(0);
}

}  // namespace symfuse::cli
