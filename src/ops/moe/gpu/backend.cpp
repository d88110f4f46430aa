#include "base/errors.h"
#include "ops/gpu_formats.h"
#include "ops/moe/check.h"
#include "ops/moe/gpu/forward.h"

namespace symfuse::detail {
namespace {

class GpuBackend final : public MoeBackend {
 public:
  GpuBackend(Device device, const MoeConfig& config) : device_(device), config_(config) {}

  void join(Collective& call, Signature& signature) const override {
    require(config_.activation == Activation::kSilu, "the activation is {}, and GPUs have only silu",
            activation_name(config_.activation));
    require(!config_.limit, "a limit is given, which GPUs do not support");
    require(config_.weighting == Weighting::kOutput, "the weighting is input, and GPUs have only output");
    require(config_.placement.group_size(call.size()) == 1,
            "the placement is sliced, and GPUs hold only whole experts");
    check_gpu_quantization(config_.quantize);
    if (config_.quantize == Quantization::kInt8) require_narrow("int8 weights");
    if (config_.dtype == DType::kFloat16) require_narrow("fp16");
    TeamGpu::join(call, signature, device_);
  }

  void admit(const MoeWeights& weights) const override {
    check_gpu_weight("gate_up", weights.gate_up, device_);
    check_gpu_weight("gate", weights.gate, device_);
    check_gpu_weight("up", weights.up, device_);
    check_gpu_weight("down", weights.down, device_);
    for (const Weight* weight : {&weights.gate_up, &weights.gate, &weights.up, &weights.down}) {
      if (weight->data.dtype() == DType::kInt8) require_narrow("int8 weights");
    }
  }

  void reserve(const Collective& /*call*/, const ExpertMap& map, const ExpertKinds& kinds) override {
    const DType type = std::get<Dense>(kinds.up().kind.layout).type;
    require(kinds.down().kind.layout == kinds.up().kind.layout,
            "up is {} and down is {}: on a GPU both or neither must be int8", kinds.up().format.data(),
            kinds.down().format.data());
    experts_ = {gpu_of(device_), config_, type, std::ssize(map.mine)};
  }

  void pack(int64_t first, const Projections& projections) override {
    experts_.pack(gpu_of(device_), first, projections);
  }
  int64_t weight_bytes() const override { return experts_.weight_bytes(); }

  ConstTensorView ids_on_host(Collective& call, Signature& signature, const ConstTensorView& ids,
                              const MoeOptions& options) const override {
    require(!options.same_tokens, "same_tokens is set, which GPUs do not support");
    return fetch_ids(call, signature, ids, options.stream);
  }

  void forward(Collective& call, const ExpertMap& map, const Batch& batch, const MoeOptions& options,
               MoeStats& stats) const override {
    run_forward(call, map, experts_, batch, options, stats);
  }

 private:
  void require_narrow(std::string_view what) const {
    require(
        config_.arithmetic == Arithmetic::kNarrow,
        "for {}, GPUs have only the narrow arithmetic, which rounds more: ask for it with arithmetic=\"narrow\", or in "
        "C++ with .arithmetic = Arithmetic::kNarrow",
        what);
  }

  const Device device_;
  const MoeConfig& config_;
  GpuExperts experts_;
};

}  // namespace

std::unique_ptr<MoeBackend> make_gpu_backend(Device device, const MoeConfig& config) {
  return std::make_unique<GpuBackend>(device, config);
}

}  // namespace symfuse::detail
