#include "workload.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace bench {

using symfuse::DType;

Experts plain_experts(const symfuse::Team& world, const MoeShape& shape, DType type) {
  const int64_t held = std::ssize(symfuse::local_experts(world, shape.experts));
  const int64_t h = shape.hidden;
  const int64_t i = shape.intermediate;
  const Buffer data = Buffer::random(type, 2 * held * h * i, world.pe(), 0.02F);
  const Buffer scales = Buffer::random(DType::kFloat32, held * std::max(h, 2 * i), world.pe(), 3e-4F);
  const auto weight = [&](int64_t outputs, int64_t inputs) {
    symfuse::Weight weight{{data.data(), type, {held, outputs, inputs}}};
    if (type == DType::kInt8) weight.scales = {scales.data<float>(), {held, outputs}};
    return weight;
  };
  return {{weight(2 * i, h), weight(h, i)},
          shape.weights_per_expert() * size_of(type),
          {data, scales},
          symfuse::Arithmetic::kNarrow};
}

symfuse::MoeLayer make_layer(const symfuse::Team& world, const MoeShape& shape, const Experts& experts,
                             bool quantize_activations, const symfuse::Placement& placement) {
  symfuse::MoeConfig config{shape.experts, shape.hidden, shape.intermediate, shape.dtype};
  config.quantize_activations = quantize_activations;
  config.arithmetic = experts.arithmetic;
  config.placement = placement;
  return {world, config, experts.weights};
}

Batch::Batch(int pe, int pes, const MoeShape& shape, int64_t tokens_per_pe)
    : shape_(shape),
      pe_(pe),
      pes_(pes),
      tokens_(tokens_per_pe),
      x_(Buffer::random(shape.dtype, tokens_ * shape.hidden, pe_)),
      out_(tokens_ * shape.hidden * size_of(shape.dtype)),
      ids_(pes_ * tokens_ * shape.slots),
      factors_(tokens_ * shape.slots, 0.125F),
      by_age_(shape.experts) {
  std::iota(by_age_.begin(), by_age_.end(), 0);
  std::shuffle(by_age_.begin(), by_age_.end(), random_);
  reroute();
}

void Batch::reroute() {
  for (auto token = ids_.begin(); token != ids_.end(); token += shape_.slots) {
    for (auto slot = token; slot != token + shape_.slots; ++slot) {
      do {
        *slot = static_cast<std::int32_t>(random_() % shape_.experts);
      } while (!shape_.ids_repeat && std::find(token, slot, *slot) != slot);
    }
  }
  // Left as they are, some ids would name an expert of the last call. In a model, other layers have evicted it by now.
  std::shuffle(by_age_.begin(), by_age_.begin() + shape_.experts / 2, random_);
  std::vector<std::int32_t> renamed(shape_.experts, -1);
  auto oldest = by_age_.begin();
  for (std::int32_t& id : ids_) {
    if (renamed[id] < 0) renamed[id] = *oldest++;
    id = renamed[id];
  }
  std::rotate(by_age_.begin(), oldest, by_age_.end());
}

std::vector<int64_t> Batch::rows() const {
  std::vector<int64_t> rows(shape_.experts);
  for (auto token = ids_.begin(); token != ids_.end(); token += shape_.slots) {
    for (const std::int32_t id : std::set(token, token + shape_.slots)) ++rows[id];
  }
  return rows;
}

double Batch::giga_operations() const {
  const std::vector<int64_t> all = rows();
  return 2e-9 * static_cast<double>(std::accumulate(all.begin(), all.end(), int64_t{0}) * shape_.weights_per_expert());
}

std::vector<int64_t> Batch::active_experts() const {
  const std::vector<int> owners = symfuse::Placement().owners(shape_.experts, pes_);
  std::vector<int64_t> active(pes_);
  for (const std::int32_t id : std::set(ids_.begin(), ids_.end())) ++active[owners[id]];
  return active;
}

Contender with_new_routes(const std::string& name, const Batch& batch, int calls,
                          const std::function<void(const Batch&)>& call) {
  return repeated(name, calls, [call, own = std::make_shared<Batch>(batch)] {
    own->reroute();
    call(*own);
  });
}

}  // namespace bench
