#include "job/model_shard.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <system_error>

#include <fmt/core.h>

#include "job/arrays.h"

namespace symfuse::llama {
namespace {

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

std::vector<int> pes_sharing_memory(const Team& world, const Weights& weights) {
  const std::vector<int64_t> names = from_every_pe(world, name_of_memory());
  std::vector<int> pes;
  for (int pe = 0; pe < world.size(); ++pe) {
    if (names[pe] == names[world.pe()] || weights.is_neighbour(pe)) pes.push_back(pe);
  }
  return pes;
}

bool has_remote_pe(const Team& world, const Weights& weights) {
  for (int pe = 0; pe < world.size(); ++pe) {
    if (!weights.is_neighbour(pe)) return true;
  }
  return false;
}

std::optional<int> find_pe_without(const NodeKernels* kernels, const Team& world) {
  if (world.size() == 1) return std::nullopt;
  const std::vector<int64_t> builds = from_every_pe(world, kernels != nullptr ? kernels->fingerprint() : 0);
  const auto other = std::ranges::find_if(builds, [&](int64_t build) { return build != builds[0]; });
  return other != builds.end() ? std::optional(static_cast<int>(other - builds.begin())) : std::nullopt;
}

}  // namespace

ModelShard::ModelShard(const Team& world, NodeKernels* kernels)
    : world_(world),
      kernels_(kernels),
      weights_(world),
      spans_hosts_(has_remote_pe(world, weights_)),
      sharing_memory_(pes_sharing_memory(world, weights_)),
      pe_without_kernels_(find_pe_without(kernels, world)),
      products_(world, weights_),
      caches_(world),
      recurrence_(world) {
  if (kernels != nullptr) kernels->lend_threads(world);
}

void ModelShard::announce(Order& order) {
  if (world_.size() == 1) return;
  struct {
    Order order;
    int64_t attached;
  } envelope{order, std::ssize(attachment_.bytes())};
  world_.broadcast({&envelope, DType::kUInt8, {sizeof envelope}}, 0);
  order = envelope.order;
  attachment_.reset(envelope.attached);
  if (envelope.attached > 0) world_.broadcast({attachment_.bytes().data(), DType::kUInt8, {envelope.attached}}, 0);
}

void ModelShard::execute(const Reserve& order) const {
  together(world_, "loading", [&] {
    int64_t needed = 0;
    for (const int pe : sharing_memory_) {
      needed += order.sliced / world_.size() + order.whole + kHeadroom;
      const bool reads_file = order.is_in_file && weights_.is_neighbour(0) && weights_.is_neighbour(pe);
      needed += pe == 0 ? order.on_leader : reads_file ? 0 : order.largest / world_.size();
    }
    const int64_t available = machine_info().available_bytes;
    if (needed <= available) return;
    throw std::runtime_error(fmt::format("out of memory: {} {} MiB on this host, and {} MiB is available",
                                         order.is_for_weights ? "the weights need" : "the context needs",
                                         (needed >> 20) + 1, available >> 20));
  });
}

void ModelShard::execute(const RunLayer& order, const RunLayer::Tokens& tokens) {
  const Dims rows{tokens.count, order.hidden};
  const Dims slots{tokens.count, order.slots};
  weights_.layer(order.layer)
      .forward({tokens.rows, rows}, {tokens.rows, rows}, {tokens.ids, slots}, {tokens.weights, slots});
}

void ModelShard::execute(const Drop& order) {
  weights_.drop(order.id);
  caches_.drop(order.id);
  plans_.erase(order.id);
}

/// Pages are locked as they are first touched. Under a limit, locking later mappings too would make those fail.
void ModelShard::execute(const Lock& /*order*/) const {
  together(world_, "mlock", [] {
    rlimit limit{};
    const bool is_unlimited = ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY;
    if (::mlockall(MCL_CURRENT | MCL_ONFAULT | (is_unlimited ? MCL_FUTURE : 0)) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot lock the weights without `ulimit -l unlimited`");
  });
}

std::vector<int64_t> ModelShard::execute(const Tally& /*order*/) const {
  return from_every_pe(world_, weights_.bytes());
}

void ModelShard::execute(const Mirror& order) {
  Address first = order.changed.first;
  if (world_.pe() != 0) {
    const Span mirror = mirrors_.of(order.tensor).span();
    if (order.clears) Mapping::zero(mirror);
    first += mirror.first - order.tensor.first;
  }
  if (order.changed.bytes > 0)
    world_.broadcast({reinterpret_cast<void*>(first), DType::kUInt8, {order.changed.bytes}}, 0);
}

void ModelShard::execute(const CollectState& order) {
  StateRows row = order.row;
  if (world_.pe() != 0) row.first = reinterpret_cast<Address>(mirrors_.at(row.first));
  recurrence_.join(row, 1, Holder::kLeader);
}

/// The plans that it replaces go last, so that it inherits their scratch memory.
void ModelShard::install(const Replay& order) {
  Plan plan;
  plan.tokens = order.tokens;
  std::vector<Id> replaced;
  attachment_.take(plan.steps, plan.nodes, plan.operands, plan.scratch, plan.inputs, replaced);
  plans_.try_emplace(order.plan, std::move(plan), world_, mirrors_, kernels_);
  for (const Id id : replaced) plans_.erase(id);
}

void ModelShard::execute(const Replay& order) {
  try {
    if (order.is_new) install(order);
    const BoundPlan& plan = plans_.at(order.plan);
    plan.take_inputs(attachment_);
    caches_.take_accesses(order.accesses, attachment_);
    plan.replay(products_, caches_, recurrence_);
  } catch (const std::exception& error) {
    if (world_.size() > 1) world_.abort(error.what());  // The others may be at any step.
    throw;
  }
}

}  // namespace symfuse::llama
