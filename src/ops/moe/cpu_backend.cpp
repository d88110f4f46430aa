#include "base/errors.h"
#include "base/resources.h"
#include "ops/moe/forward.h"

namespace symfuse::detail {
namespace {

class CpuBackend final : public MoeBackend {
 public:
  CpuBackend(Job& job, const MoeConfig& config, std::vector<PackedWeights> packed)
      : experts_(job, config, std::move(packed)) {}

  void join(Collective& /*call*/, Signature& /*signature*/) const override {}
  void admit(const MoeWeights& /*weights*/) const override {}

  /// The PEs of a machine pack at the same time, so what counts is their sum.
  void reserve(const Collective& call, const ExpertMap& map, const ExpertKinds& kinds) override {
    double bytes = 0;
    for (int rank = 0; rank < call.size(); ++rank) {
      if (!call.job().board().hosts().same_machine(call.group().pes()[rank])) continue;
      bytes += experts_.bytes_for(kinds, map.held[rank / map.group_size], widths_of(map, rank % map.group_size));
    }
    if (bytes > 0x1p62)
      fail(ErrorCode::kOutOfMemory, "out of memory: the layer's weights need {}", format_bytes(bytes));
    check_memory("packing the layer on all PEs", static_cast<int64_t>(bytes));
    experts_.reserve(kinds, std::ssize(map.mine), widths_of(map, map.member));
  }

  void pack(int64_t first, const Projections& projections) override { experts_.pack(first, projections); }
  int64_t weight_bytes() const override { return experts_.weight_bytes(); }

  ConstTensorView ids_on_host(Collective& /*call*/, Signature& /*signature*/, const ConstTensorView& ids,
                              const MoeOptions& /*options*/) const override {
    return ids;
  }

  void forward(Collective& call, const ExpertMap& map, const Batch& batch, const MoeOptions& options,
               MoeStats& stats) const override {
    run_forward(call, map, experts_, batch, options, stats);
  }

 private:
  Experts::Widths widths_of(const ExpertMap& map, int member) const {
    return {map.slice(experts_.config().intermediate_size, member).count,
            map.slice(experts_.config().hidden_size, member).count};
  }

  Experts experts_;
};

}  // namespace

std::unique_ptr<MoeBackend> make_cpu_backend(Job& job, const MoeConfig& config, std::vector<PackedWeights> packed) {
  return std::make_unique<CpuBackend>(job, config, std::move(packed));
}

}  // namespace symfuse::detail
