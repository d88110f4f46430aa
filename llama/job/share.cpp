#include "job/share.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>

#include <fmt/core.h>

namespace symfuse::llama {
namespace {

constexpr int64_t kFloat = sizeof(float);

/// For what a PE allocates without a check: stacks, small buffers and padding.
constexpr int64_t kHeadroom = 16 << 20;

/// The same for processes of one machine and control group, even if they talk through the network.
std::uint64_t name_of_memory() {
  std::error_code ignored;
  std::string name = std::filesystem::read_symlink("/proc/self/ns/cgroup", ignored);
  for (const char* const path : {"/proc/sys/kernel/random/boot_id", "/proc/self/cgroup"}) {
    std::ifstream file(path);
    name.append(std::istreambuf_iterator<char>(file), {});
  }
  return std::hash<std::string>()(name);
}

std::vector<int> pes_sharing_memory(const Team& world, const Courier& courier) {
  const auto own = static_cast<int64_t>(name_of_memory());
  std::vector<int64_t> names(world.size());
  world.all_gather(names, {&own, {1}});
  std::vector<int> pes;
  for (int pe = 0; pe < world.size(); ++pe) {
    if (names[pe] == own || courier.is_neighbour(pe)) pes.push_back(pe);
  }
  return pes;
}

bool has_remote_pe(const Team& world, const Courier& courier) {
  for (int pe = 0; pe < world.size(); ++pe) {
    if (!courier.is_neighbour(pe)) return true;
  }
  return false;
}

TensorView no_rows(int64_t width, DType type = DType::kFloat32) { return {nullptr, type, {0, width}}; }

/// The slots that have an expert, in the order of the experts.
struct SortedSlots {
  SortedSlots(std::span<const std::int32_t> ids, int64_t experts) : offsets(experts + 1) {
    for (const std::int32_t id : ids) {
      if (id < -1 || id >= experts)
        throw std::out_of_range(fmt::format("expert id {} is out of range ({} experts)", id, experts));
      if (id >= 0) ++offsets[id + 1];
    }
    std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
    slots.resize(offsets.back());
    std::vector<int64_t> next = offsets;
    for (int64_t slot = 0; slot < std::ssize(ids); ++slot) {
      if (ids[slot] >= 0) slots[next[ids[slot]]++] = slot;
    }
  }

  std::vector<int64_t> offsets;
  std::vector<int64_t> slots;
};

void put_in_slots(const TensorView& out, const float* results, std::span<const int64_t> sorted,
                  std::span<const std::int32_t> ids) {
  const int64_t width = out.size(1);
  const auto row = [&](int64_t slot) { return static_cast<float*>(out.data()) + slot * out.stride(0); };
  for (int64_t i = 0; i < std::ssize(sorted); ++i) std::copy_n(results + i * width, width, row(sorted[i]));
  for (int64_t slot = 0; slot < std::ssize(ids); ++slot) {
    if (ids[slot] < 0) std::fill_n(row(slot), width, 0.F);
  }
}

/// It never shrinks, since growing again would fill it with zeros.
template <class T>
std::span<T> make_room(std::vector<T>& buffer, int64_t count) {
  if (std::ssize(buffer) < count) buffer.resize(count);
  return std::span(buffer).first(count);
}

/// What a broadcast reads on PE 0, and writes on a worker.
template <class T>
std::span<T> given_or_room(const ConstTensorView& given, std::vector<T>& buffer, int64_t count) {
  if (given.data() == nullptr) return make_room(buffer, count);
  return {static_cast<T*>(const_cast<void*>(given.data())), static_cast<std::size_t>(count)};
}

}  // namespace

Share::Share(const Team& world)
    : world_(world),
      leader_alone_(world.split(world.pe() == 0 ? 0 : -1)),
      courier_(world),
      spans_hosts_(has_remote_pe(world, courier_)),
      sharing_memory_(pes_sharing_memory(world, courier_)) {}

void Share::announce(Order& order) const {
  if (world_.size() > 1) world_.broadcast({&order, DType::kUInt8, {sizeof order}}, 0);
}

void Share::together(std::string_view what, const std::function<void()>& step) const {
  try {
    step();
  } catch (const std::exception& error) {
    world_.refuse(what, error.what());
  }
  world_.barrier();
}

void Share::obey(const Reserve& order) const {
  together("loading", [&] {
    int64_t needed = 0;
    for (const int pe : sharing_memory_)
      needed += order.sliced / world_.size() + (pe == 0 ? order.on_leader : order.largest / world_.size()) + kHeadroom;
    const int64_t available = machine_info().available_bytes;
    if (needed <= available) return;
    throw std::runtime_error(fmt::format("out of memory: the weights need {} MiB on this host, and {} MiB is available",
                                         (needed >> 20) + 1, available >> 20));
  });
}

ConstTensorView Share::receive(std::span<const RowRange> rows, const Runs& first_rows,
                               std::vector<std::byte>& storage) const {
  const auto [first, experts, row_bytes, stride] = first_rows;
  const Dims shape{experts, rows[world_.pe()].count, row_bytes};
  together("loading", [&] { storage.resize(leads() ? 0 : shape[0] * shape[1] * shape[2]); });
  const auto slice_of = [&, all = first_rows](int pe) {
    return Runs{leads() ? all.first + rows[pe].first * all.bytes : nullptr, all.count, rows[pe].count * all.bytes,
                all.stride};
  };
  courier_.hand_out(slice_of, storage);
  if (leads()) return {first, DType::kUInt8, shape, {stride, row_bytes, 1}};
  return {storage.data(), DType::kUInt8, shape};
}

void Share::obey(const Pack& order, const std::byte* rows, int64_t expert_stride) {
  const auto matrix = [&](const void* data, int64_t outputs) {
    return Weight{.data = {data, DType::kUInt8, {outputs, order.row_bytes}}, .format = order.format.data()};
  };
  const LinearConfig config{.quantize_activations = true, .name = order.name.data(), .outputs = order.outputs};
  if (order.layout == Layout::kLeaderOnly) {
    dense_.emplace(order.id, Linear(leader_alone_.value(), matrix(rows, order.outputs), config));
    return;
  }
  const RowRange own = local_rows(world_, order.outputs, Placement::sliced());
  std::vector<RowRange> all(world_.size());
  world_.all_gather({all.data(), DType::kInt64, {world_.size(), 2}}, {&own, DType::kInt64, {2}});
  std::vector<std::byte> storage;
  const ConstTensorView slice =
      receive(all, {const_cast<std::byte*>(rows), order.experts, order.row_bytes, expert_stride}, storage);
  if (order.layout == Layout::kDense) {
    dense_.emplace(order.id, Linear(world_, matrix(slice.data(), own.count), config));
    return;
  }
  std::optional<GroupedMatmul> stack;
  together("packing", [&] {
    stack = GroupedMatmul(world_, {.data = slice, .format = order.format.data()}, {.quantize_activations = true});
  });
  stacks_.emplace(order.id, Stack{stack.value(), all, config.name});
}

void Share::obey(const Drop& order) {
  layers_.erase(order.id);
  stacks_.erase(order.id);
  dense_.erase(order.id);
}

std::vector<int64_t> Share::obey(const Tally& /*order*/) const {
  int64_t bytes = 0;
  for (const auto& [id, layer] : dense_) bytes += layer.weight_bytes();
  for (const auto& [id, stack] : stacks_) bytes += stack.own.weight_bytes();
  std::vector<int64_t> all(world_.size());
  world_.all_gather(all, {&bytes, {1}});
  return all;
}

void Share::obey(const Multiply& order, std::span<const TensorView> outs, const ConstTensorView& x) {
  outputs_.clear();
  for (int i = 0; i < order.count; ++i) {
    const Linear& layer = dense_.at(order.ids[i]);
    outputs_.push_back({layer, leads() ? outs[i] : no_rows(layer.shape()[0])});
  }
  Linear::forward_together(outputs_, leads() ? x : no_rows(outputs_[0].layer.shape()[1]));
}

void Share::obey(const MultiplyRouted& order, const Routed& call) {
  const Stack& stack = stacks_.at(order.id);
  const int64_t inputs = stack.own.shape()[2];
  const int64_t slots = order.tokens * order.slots;
  const int64_t own = stack.rows[world_.pe()].count;
  const int64_t width = leads() ? stack.outputs() : own;  // PE 0's columns come first, with room for the others'.
  std::span<float> x;
  std::span<std::int32_t> ids;
  together(stack.name, [&] {
    x = given_or_room(call.x, x_, order.tokens * order.rows_per_token * inputs);
    ids = given_or_room(call.ids, ids_, slots);
    make_room(sorted_rows_, slots * inputs);
    make_room(sorted_results_, slots * width);
  });
  world_.broadcast({x.data(), {std::ssize(x)}}, 0);
  world_.broadcast({ids.data(), {slots}}, 0);

  std::vector<int64_t> sorted;
  together(stack.name, [&] {
    SortedSlots sorting(ids, stack.own.shape()[0]);
    sorted = std::move(sorting.slots);
    const int64_t count = std::ssize(sorted);
    for (int64_t i = 0; i < count; ++i)
      std::copy_n(&x[order.row_of(sorted[i]) * inputs], inputs, &sorted_rows_[i * inputs]);
    if (own > 0)
      stack.own.forward({sorted_results_.data(), {count, own}, {width, 1}}, {sorted_rows_.data(), {count, inputs}},
                        sorting.offsets);
  });
  collect_columns(stack, std::ssize(sorted), width);
  if (leads()) put_in_slots(call.out, sorted_results_.data(), sorted, ids);
}

void Share::collect_columns(const Stack& stack, int64_t rows, int64_t width) {
  const std::span results = std::as_writable_bytes(std::span(sorted_results_).first(rows * width));
  const auto columns_of = [&](int pe) {
    return Runs{leads() ? results.data() + stack.rows[pe].first * kFloat : nullptr, rows, stack.rows[pe].count * kFloat,
                width * kFloat};
  };
  courier_.collect(columns_of, results.first(leads() ? 0 : results.size()));
}

void Share::obey(const Fuse& order, const Biases& biases) {
  std::array<std::vector<std::byte>, 3> storage;
  const auto projection = [&](const Fuse::Projection& part, int index) {
    const Stack& stack = stacks_.at(part.id);
    if (!part.biased) return PackedExperts::Projection{stack.own};
    const ConstTensorView& whole = biases[index];
    const Runs first_rows{static_cast<std::byte*>(const_cast<void*>(whole.data())), stack.own.shape()[0], kFloat,
                          whole.stride(0) * kFloat};
    const ConstTensorView own = receive(stack.rows, first_rows, storage[index]);
    return PackedExperts::Projection{
        stack.own, {own.data(), DType::kFloat32, {own.size(0), own.size(1)}, {own.stride(0) / kFloat, 1}}};
  };
  const PackedExperts experts{order.gate ? std::optional(projection(*order.gate, 0)) : std::nullopt,
                              projection(order.up, 1), projection(order.down, 2)};
  const Stack& down = stacks_.at(order.down.id);
  const MoeConfig config{.num_experts = down.own.shape()[0],
                         .hidden_size = down.outputs(),
                         .intermediate_size = down.own.shape()[2],
                         .dtype = DType::kFloat32,
                         .placement = Placement::sliced(),
                         .quantize_activations = true,
                         .activation = order.activation,
                         .limit = order.limit,
                         .alpha = order.alpha,
                         .name = down.name};
  layers_.insert_or_assign(order.down.id, Layer{MoeLayer::from_packed(world_, config, experts), config.hidden_size});
}

void Share::obey(const Forward& order, const Routed& call) {
  auto& [moe, hidden_size] = layers_.at(order.id);
  if (leads()) {
    moe.forward(call.out, call.x, call.ids, call.weights);
  } else {
    moe.forward(no_rows(hidden_size), no_rows(hidden_size), no_rows(1, DType::kInt32), no_rows(1));
  }
}

}  // namespace symfuse::llama
