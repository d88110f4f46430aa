#include "job/arrays.h"

#include <numeric>

namespace symfuse::llama {

ConstTensorView view_of(const Array& array) {
  if (array.data == 0) return {};
  const auto [n0, n1, n2, n3] = array.sizes;
  const int64_t size = size_of(array.type);
  const Dims strides{array.strides[3] / size, array.strides[2] / size, array.strides[1] / size, 1};
  return {reinterpret_cast<const void*>(array.data), array.type, {n3, n2, n1, n0}, strides};
}

void gather_in_place(const Team& team, void* data, int64_t unit, const std::function<int64_t(int)>& parts) {
  if (team.size() == 1) return;
  thread_local std::vector<int64_t> counts;
  counts.resize(team.size());
  for (int pe = 0; pe < team.size(); ++pe) counts[pe] = parts(pe) * unit;
  const auto before = [&](int pe) { return std::reduce(counts.begin(), counts.begin() + pe); };
  team.all_gather({data, DType::kUInt8, {before(team.size())}},
                  {static_cast<std::byte*>(data) + before(team.pe()), DType::kUInt8, {counts[team.pe()]}},
                  {.counts = counts});
}

std::vector<int64_t> from_every_pe(const Team& team, std::uint64_t value) {
  const auto own = static_cast<int64_t>(value);
  std::vector<int64_t> all(team.size());
  team.all_gather(all, {&own, {1}});
  return all;
}

}  // namespace symfuse::llama
