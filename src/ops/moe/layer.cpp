#include <utility>

#include "base/errors.h"
#include "base/overlap.h"
#include "ops/checks.h"
#include "ops/moe/backend.h"
#include "ops/moe/check.h"
#include "ops/moe/grouped.h"
#include "ops/slicing/batches.h"
#include "symfuse/moe.h"

namespace symfuse {

using namespace detail;

class MoeLayer::Impl {
 public:
  Impl(Team team, MoeConfig config, Device device)
      : team_(std::move(team)),
        config_(std::move(config)),
        device_(device),
        backend_(device.is_cpu() ? make_cpu_backend(Group::of(team_).job(), config_)
                                 : make_gpu_backend(device, config_)) {}

  void pack(const MoeWeights& weights) {
    build([&] { return check(weights, std::ssize(map_.mine)); },
          [&](const Projections& all) { backend_->pack(0, all); });
  }

  void load(const ExpertLoader& loader) {
    const auto load_one = [&](int64_t index, FunctionRef<void(Projections)> use) {
      about_expert(map_.mine[index], [&] { use(check(loader(map_.mine[index]), std::nullopt)); });
    };
    const auto load_first = [&] {
      require(loader != nullptr, "the loader is empty");
      Projections first;
      if (!map_.mine.empty()) load_one(0, [&](Projections loaded) { first = std::move(loaded); });
      return first;
    };
    build(load_first, [&](const Projections& first) {
      const ExpertKinds kinds(first);
      backend_->pack(0, first);
      for (int64_t index = 1; index < std::ssize(map_.mine); ++index) {
        load_one(index, [&](const Projections& next) {
          for (std::size_t i = 0; i < next.size(); ++i) check_like_first(next[i], kinds.entries[i]);
          backend_->pack(index, next);
        });
      }
    });
  }

  void share(const PackedExperts& experts) {
    const auto take_stacks = [&] {
      require(config_.device.value_or(Device{}).is_cpu(), "the device is a GPU, and packed experts run only on CPUs");
      PackedProjections packed(config_, map_, experts.gate.has_value());
      const auto take = [&](std::string_view name, const PackedExperts::Projection& given) {
        const GroupedMatmul::Impl* const stack = given.stack.impl_.get();
        require(stack != nullptr, "{} has been moved from", name);
        require(&stack->job() == &Group::of(team_).job(), "{} belongs to another job", name);
        require(stack->arithmetic() == config_.arithmetic,
                "{} was packed for the {} arithmetic, and the layer has the {} one", name, name_of(stack->arithmetic()),
                name_of(config_.arithmetic));
        packed.add(name, stack->weights(), stack->kind(), given);
      };
      if (experts.gate) take("gate", *experts.gate);
      take("up", experts.up);
      take("down", experts.down);
      backend_ = make_cpu_backend(Group::of(team_).job(), config_, std::move(packed.stacks));
      return packed.kinds;
    };
    Collective::run(Group::of(team_), "MoeLayer",
                    [&](Collective& call) { agree(call, take_stacks, [](const ExpertKinds& /*kinds*/) {}); });
  }

  const MoeStats& forward(const Batch& batch, const MoeOptions& options) {
    const Subject subject{traced_name_, batch.x.rank() > 0 ? batch.x.size(0) : 0};
    Collective::run(Group::of(team_), "moe", subject, [&](Collective& call) {
      BatchSize size{};
      ConstTensorView ids;
      call.open_alike(options.same_tokens, [&](Signature& signature) {
        check_tokens(batch.x, batch.expert_ids, config_.dtype, config_.hidden_size, options, device_);
        check_outputs(batch.out, batch.expert_weights, config_.dtype, config_.hidden_size, batch.expert_ids.shape(),
                      device_);
        check_overlap(batch);
        ids = backend_->ids_on_host(call, signature, batch.expert_ids, options);
        check_id_range(ids, config_.num_experts);
        size = {batch.x.size(0), ids.size(1)};
        signature.add("layer", number_).add("hidden_size", config_.hidden_size).add("dtype", name_of(config_.dtype));
        signature.add("capacity", options.capacity).carry(std::as_bytes(std::span(&size, 1)));
        compare_tokens(call, signature, options.same_tokens, batch.x,
                       [&](int64_t token) { return hash_of_routes(ids, batch.expert_weights, token); });
      });
      stats_ = {.rows_per_expert = std::move(stats_.rows_per_expert)};
      stats_.rows_per_expert.assign(map_.size(), 0);
      backend_->forward(call, map_, {batch.out, batch.x, ids, batch.expert_weights}, options, stats_);
    });
    return stats_;
  }

  int64_t weight_bytes() const { return backend_->weight_bytes(); }

 private:
  /// Layers are numbered as a team makes them, so that PEs which call different ones find out.
  struct Count {
    int64_t made = 0;
  };

  /// A token is read before its own output is written, so `out` may be `x` itself.
  static void check_overlap(const Batch& batch) {
    const auto& [out, x, ids, weights] = batch;
    const bool in_place = out.data() == x.data() && (x.size(0) <= 1 || out.stride(0) == x.stride(0));
    check_apart({{"out", out}}, {{"expert_ids", ids}, {"expert_weights", weights}});
    if (!in_place) check_apart({{"out", out}}, {{"x", x}});
  }

  Projections check(const MoeWeights& weights, std::optional<int64_t> experts) const {
    backend_->admit(weights);
    return check_weights(config_, map_, weights, experts, device_);
  }

  void build(FunctionRef<Projections()> first_weights, FunctionRef<void(const Projections&)> pack_all) {
    Collective::run(Group::of(team_), "MoeLayer", [&](Collective& call) {
      Projections projections;
      agree(
          call,
          [&] {
            projections = first_weights();
            return map_.mine.empty() ? ExpertKinds() : ExpertKinds(projections);
          },
          [&](const ExpertKinds& kinds) { backend_->reserve(call, map_, kinds); });
      call.together([&] {
        if (!map_.mine.empty()) pack_all(projections);
      });
    });
  }

  /// The PEs agree on the shapes, and then on what the experts are. Errors from either step are those of all.
  void agree(Collective& call, FunctionRef<ExpertKinds()> check_own, FunctionRef<void(const ExpertKinds&)> reserve) {
    ExpertKinds mine;
    call.open([&](Signature& signature) {
      check_config(config_);
      map_ = {config_.placement, config_.num_experts, call.size(), call.rank()};
      backend_->join(call, signature);
      mine = check_own();
      signature.add("num_experts", config_.num_experts).add("hidden_size", config_.hidden_size);
      signature.add("intermediate_size", config_.intermediate_size).add("dtype", name_of(config_.dtype));
      signature.add("activation", activation_name(config_.activation)).add("placement hash", map_.fingerprint);
      signature.add("PEs for an expert", map_.group_size).add("name", config_.name);
      signature.add("arithmetic", name_of(config_.arithmetic));
      signature.carry(std::as_bytes(std::span(&mine, 1)));
    });
    const auto kinds = mine.count == 0 ? call.payload_as<ExpertKinds>(map_.owner.front() * map_.group_size) : mine;
    const GateOptions gate = gate_options(config_);
    const std::string matrices[] = {to_string(kinds.up()), to_string(kinds.entries[0]), to_string(kinds.down())};
    const std::string numbers[] = {fmt::format("{}", gate.limit), fmt::format("{}", gate.alpha)};
    call.open([&](Signature& signature) {
      signature.add("weights", matrices[0]).add("gate", matrices[1]).add("down", matrices[2]);
      signature.add("quantize_activations", config_.quantize_activations ? "true" : "false");
      signature.add("limit", numbers[0]).add("alpha", numbers[1]);
      signature.add("weighting", config_.weighting == Weighting::kInput ? "input" : "output");
      reserve(kinds);
    });
    number_ = call.state<Count>().made++;
    traced_name_ = call.job().traced_name(config_.name);
  }

  const Team team_;
  const MoeConfig config_;
  const Device device_;
  std::unique_ptr<MoeBackend> backend_;
  ExpertMap map_;
  int64_t number_ = 0;
  std::string_view traced_name_;
  MoeStats stats_;
};

MoeLayer::MoeLayer(const Team& team, const MoeConfig& config, const MoeWeights& weights) {
  const Weight& first = is_given(weights.up) ? weights.up : weights.gate_up;
  impl_ = std::make_unique<Impl>(team, config, config.device.value_or(first.data.device()));
  impl_->pack(weights);
}

MoeLayer MoeLayer::load(const Team& team, const MoeConfig& config, const ExpertLoader& loader) {
  auto impl = std::make_unique<Impl>(team, config, config.device.value_or(Device{}));
  impl->load(loader);
  return MoeLayer(std::move(impl));
}

MoeLayer MoeLayer::from_packed(const Team& team, const MoeConfig& config, const PackedExperts& experts) {
  auto impl = std::make_unique<Impl>(team, config, Device{});
  impl->share(experts);
  return MoeLayer(std::move(impl));
}

MoeLayer::MoeLayer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
MoeLayer::MoeLayer(MoeLayer&&) noexcept = default;
MoeLayer& MoeLayer::operator=(MoeLayer&&) noexcept = default;
MoeLayer::~MoeLayer() = default;

const MoeStats& MoeLayer::forward(const TensorView& out, const ConstTensorView& x, const ConstTensorView& expert_ids,
                                  const ConstTensorView& expert_weights, const MoeOptions& options) {
  require(impl_ != nullptr, "this MoeLayer has been moved from");
  return impl_->forward({out, x, expert_ids, expert_weights}, options);
}

std::int64_t MoeLayer::weight_bytes() const { return impl_ ? impl_->weight_bytes() : 0; }

}  // namespace symfuse
