#pragma once

#include <memory>

#include "kernels/cpu/packed_weights.h"
#include "ops/moe/placement.h"
#include "ops/moe/projections.h"
#include "runtime/collective.h"

namespace symfuse::detail {

/// One PE's arguments to a forward pass.
struct Batch {
  const TensorView& out;
  const ConstTensorView& x;
  const ConstTensorView& expert_ids;
  const ConstTensorView& expert_weights;
};

/// The part of a layer that depends on its device. The layer checks, and has the PEs agree; this packs and computes.
class MoeBackend {
 public:
  virtual ~MoeBackend() = default;

  /// Inside `open`, before any weights are read: refuses a configuration that the device lacks.
  virtual void join(Collective& call, Signature& signature) const = 0;
  /// Likewise for weights.
  virtual void admit(const MoeWeights& weights) const = 0;

  /// Inside `open`, before any PE packs: makes room for this PE's experts.
  virtual void reserve(const Collective& call, const ExpertMap& map, const ExpertKinds& kinds) = 0;
  /// Packs these as this PE's experts from `first` on.
  virtual void pack(int64_t first, const Projections& projections) = 0;
  virtual int64_t weight_bytes() const = 0;

  /// Inside `open`: refuses options that the device lacks, and returns the ids where the host can read them.
  virtual ConstTensorView ids_on_host(Collective& call, Signature& signature, const ConstTensorView& ids,
                                      const MoeOptions& options) const = 0;
  /// After an `open` whose payload was each PE's `BatchSize`. The batch's ids are those on the host, and `stats`
  /// are zero.
  virtual void forward(Collective& call, const ExpertMap& map, const Batch& batch, const MoeOptions& options,
                       MoeStats& stats) const = 0;
};

// `config` outlives them.
/// With `packed` stacks, in the order of `Projections`, it needs neither `reserve` nor `pack`.
std::unique_ptr<MoeBackend> make_cpu_backend(Job& job, const MoeConfig& config, std::vector<PackedWeights> packed = {});
std::unique_ptr<MoeBackend> make_gpu_backend(Device device, const MoeConfig& config);

}  // namespace symfuse::detail
