#include <algorithm>

#include "base/errors.h"
#include "base/resources.h"
#include "ops/moe/forward.h"

namespace symfuse::detail {
namespace {

class CpuBackend final : public MoeBackend {
 public:
  CpuBackend(const Compute& compute, const MoeConfig& config) : experts_(compute, config) {}

  void join(Collective& /*call*/, Signature& /*signature*/) const override {}
  void admit(const MoeWeights& /*weights*/) const override {}

  /// The PEs of a machine pack at the same time, so what counts is their sum.
  void reserve(const Collective& call, const ExpertMap& map, const ExpertKinds& kinds) override {
    const auto on_this_machine = std::ranges::count_if(
        map.owner, [&](int rank) { return call.job().board().hosts().same_machine(call.group().pes()[rank]); });
    const double bytes = experts_.bytes_for(kinds, on_this_machine);
    if (bytes > 0x1p62)
      fail(ErrorCode::kOutOfMemory, "out of memory: the layer's weights need {}", format_bytes(bytes));
    check_memory("packing the layer on all PEs", static_cast<int64_t>(bytes));
    experts_.reserve(kinds, std::ssize(map.mine));
  }

  void pack(int64_t first, const Projections& projections) override { experts_.pack(first, projections); }
  int64_t weight_bytes() const override { return experts_.weight_bytes(); }

  ConstTensorView ids_on_host(Collective& /*call*/, Signature& /*signature*/, const ConstTensorView& ids,
                              Stream /*stream*/) const override {
    return ids;
  }

  void forward(Collective& call, const ExpertMap& map, const Batch& batch, const MoeOptions& options,
               MoeStats& stats) const override {
    run_forward(call, map, experts_, batch, options, stats);
  }

 private:
  Experts experts_;
};

}  // namespace

std::unique_ptr<MoeBackend> make_cpu_backend(const Compute& compute, const MoeConfig& config) {
  return std::make_unique<CpuBackend>(compute, config);
}

}  // namespace symfuse::detail
