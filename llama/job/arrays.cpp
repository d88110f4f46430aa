#include "job/arrays.h"

#include <algorithm>
#include <numeric>

#include <fmt/core.h>

namespace symfuse::llama {

ConstTensorView view_of(const Array& array) {
  if (array.data == 0) return {};
  const auto [n0, n1, n2, n3] = array.sizes;
  const int64_t size = size_of(array.type);
  const Dims strides{array.strides[3] / size, array.strides[2] / size, array.strides[1] / size, 1};
  return {reinterpret_cast<const void*>(array.data), array.type, {n3, n2, n1, n0}, strides};
}

std::int32_t expert_at(const Array& ids, int64_t token, int64_t slot, int64_t experts) {
  const auto id = *reinterpret_cast<const std::int32_t*>(ids.data + token * ids.strides[1] + slot * ids.strides[0]);
  if (id < -1 || id >= experts)
    throw std::out_of_range(fmt::format("expert id {} is out of range ({} experts)", id, experts));
  return id;
}

float weight_at(const Array& weights, int64_t token, int64_t slot) {
  if (weights.data == 0) return 1;
  return *reinterpret_cast<const float*>(weights.data + token * weights.strides[2] + slot * weights.strides[1]);
}

void gather_to_leader(const Team& team, std::byte* data, int64_t bytes) {
  if (team.size() == 1) return;
  const bool leads = team.pe() == 0;
  std::vector<int64_t> received = from_every_pe(team, leads ? 0 : bytes);
  std::vector<int64_t> sent(team.size());
  sent[0] = received[team.pe()];
  if (!leads) std::ranges::fill(received, 0);
  team.all_to_all({leads ? data + bytes : nullptr, DType::kUInt8, {std::reduce(received.begin(), received.end())}},
                  {leads ? nullptr : data, DType::kUInt8, {sent[0]}},
                  {.send_counts = sent, .receive_counts = received});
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
