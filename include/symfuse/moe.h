#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "symfuse/dtype.h"
#include "symfuse/export.h"
#include "symfuse/grouped.h"
#include "symfuse/placement.h"
#include "symfuse/team.h"
#include "symfuse/tensor.h"
#include "symfuse/weight.h"

namespace symfuse {

/// This PE's experts, as stacks. Each matrix has a format of its own. A PE that holds none may pass `{}`.
/// Under a sliced placement, only this PE's `local_rows` of each matrix are read.
struct MoeWeights {
  Weight gate_up{};  ///< [experts, 2 * intermediate_size, hidden_size], the gate's rows first.
  Weight down{};     ///< [experts, hidden_size, intermediate_size].
  /// In place of `gate_up`, each [experts, intermediate_size, hidden_size]. Experts without a gate have `up` alone.
  Weight gate{};
  Weight up{};
  /// The even rows of `gate_up` are the gate's, and the odd ones are up's.
  bool interleaved = false;
  /// The matrices hold nothing but those rows, with their scales and biases. `gate_up` joins the gate's and up's.
  bool only_local_rows = false;
};

/// Returns the matrices of the expert with this id, without the experts' axis. The views stay valid until it is called
/// again. It makes no collective call on the layer's team.
using ExpertLoader = std::function<MoeWeights(std::int64_t expert)>;

/// Experts that were packed one matrix at a time, before the rest of their layer was known. Each stack has this PE's
/// `local_rows` of its `local_experts`.
struct PackedExperts {
  struct Projection {
    GroupedMatmul stack;
    /// Floats [experts, those rows], for a stack that was packed without a bias. They are copied.
    ConstTensorView bias{};
    /// One for each of those experts, or none. It multiplies the product before the bias is added. They are copied.
    std::span<const float> factors{};
  };

  std::optional<Projection> gate;
  Projection up;
  Projection down;
};

/// What an expert computes from g = gate x and u = up x. Later releases may add more.
enum class Activation {
  kSilu,         ///< silu(g) * u.
  kGelu,         ///< gelu(g) * u, by the error function.
  kGeluTanh,     ///< gelu(g) * u, by its tanh approximation.
  kRelu,         ///< relu(g) * u.
  kGptOss,       ///< g * sigmoid(alpha * g) * (u + 1).
  kReluSquared,  ///< relu(u)^2, without a gate.
};

/// What a slot's routing weight multiplies.
enum class Weighting { kOutput, kInput };

struct MoeConfig {
  std::int64_t num_experts = 0;  ///< In the whole team.
  std::int64_t hidden_size = 0;
  std::int64_t intermediate_size = 0;
  /// Of the tokens and the output: fp32, fp16 or bf16. Float weights without a format have it too, unless quantized.
  DType dtype = DType::kBFloat16;
  Quantization quantize = Quantization::kNone;
  Placement placement{};
  /// Where the layer computes; by default, where the weights are. A layer on a GPU also takes weights from the host.
  std::optional<Device> device{};
  /// Round the inputs of each product to int8, with a scale for each 32, where its weights have integer codes.
  bool quantize_activations = false;
  Arithmetic arithmetic = Arithmetic::kStandard;
  Activation activation = Activation::kSilu;
  /// Before the activation, g is cut off above this, and u at plus and minus this. By default 7 for `kGptOss`, and none
  /// for the others. DeepSeek-V4 is `kSilu` with 10.
  std::optional<float> limit{};
  /// For `kGptOss` only. By default 1.702.
  std::optional<float> alpha{};
  /// Llama 4 has `kInput`.
  Weighting weighting = Weighting::kOutput;
  /// What the timeline calls the layer. Any text, the same on all PEs.
  std::string name{};
};

struct MoeOptions {
  /// If positive, a PE, or a group that slices, serves only the first `capacity` slots sent to it, ordered by expert,
  /// source PE, token and slot. The others add nothing to their tokens.
  std::int64_t capacity = 0;
  Stream stream{};
  /// All PEs pass the same tokens, ids and weights, which are then computed once, and all get the result. PEs that
  /// differ get a `kMismatch`. On CPUs only.
  bool same_tokens = false;
};

/// What this PE did in one call.
struct MoeStats {
  /// Rows computed, by expert id. Other PEs' experts show 0, and of a group that slices only the first PE counts. So
  /// the sum over PEs is the load of the whole layer.
  std::vector<std::int64_t> rows_per_expert;
  /// Slots of this PE's tokens that a capacity turned away.
  std::int64_t dropped_slots = 0;
  /// How many parts the workspace cut the batch into.
  std::int64_t rounds = 0;
  /// Of packed weights, by the products on a CPU. Divided by the call's time, it is the memory bandwidth reached.
  std::int64_t weight_bytes_read = 0;
};

/// A parallel mixture-of-experts layer. With the default activation and weighting, and without biases:
///
///     out[t] = sum over slots s of expert_weights[t, s] * down[e] (silu(gate[e] x[t]) * up[e] x[t]),
///     where e = expert_ids[t, s]
///
/// With one release and instruction set, a token's output depends on that token and the weights alone: not on the
/// number of PEs or threads, the placement, or the rest of the batch. On GPUs that holds for int8 weights only.
class SYMFUSE_API MoeLayer {
 public:
  /// Collective. Packs this PE's experts into memory of its own, so `weights` may be freed afterwards. On a GPU it
  /// waits for all queued work first.
  MoeLayer(const Team& team, const MoeConfig& config, const MoeWeights& weights);
  MoeLayer(MoeLayer&&) noexcept;
  MoeLayer& operator=(MoeLayer&&) noexcept;
  ~MoeLayer();

  /// Collective. Packs this PE's experts one at a time, in rising order, so that no more than one is ever held twice.
  /// All have the formats of the first. An exception from `loader` is an error on every PE. The device is by default
  /// the CPU.
  static MoeLayer load(const Team& team, const MoeConfig& config, const ExpertLoader& loader);

  /// Collective. A layer on CPUs that shares the memory of the stacks, which stay usable. They belong to the team's
  /// job, and have the configuration's `quantize_activations` and `arithmetic`.
  static MoeLayer from_packed(const Team& team, const MoeConfig& config, const PackedExperts& experts);

  /// Collective. Each PE brings its own tokens, which may be none.
  ///
  /// - `out`, `x`: [tokens, hidden_size] in the layer's type, each row contiguous. `out` may be `x` itself, and
  ///   overlaps no argument otherwise.
  /// - `expert_ids`: [tokens, slots], int32 or int64. -1 marks an empty slot, and an id may repeat.
  /// - `expert_weights`: [tokens, slots], fp32, fp16 or bf16.
  ///
  /// The result is valid until the layer's next call.
  const MoeStats& forward(const TensorView& out, const ConstTensorView& x, const ConstTensorView& expert_ids,
                          const ConstTensorView& expert_weights, const MoeOptions& options = {});

  /// The size of this PE's packed weights.
  std::int64_t weight_bytes() const;

 private:
  class Impl;
  explicit MoeLayer(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

}  // namespace symfuse
