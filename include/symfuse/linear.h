#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "symfuse/export.h"
#include "symfuse/placement.h"
#include "symfuse/team.h"
#include "symfuse/weight.h"

namespace symfuse {

struct LinearConfig {
  /// As in `MoeConfig`.
  Quantization quantize = Quantization::kNone;
  bool quantize_activations = false;
  Arithmetic arithmetic = Arithmetic::kStandard;
  std::string name{};
  /// If given, the whole matrix has this many outputs, and the weight holds only this PE's `local_rows` of it.
  std::optional<std::int64_t> outputs{};
};

struct LinearOptions {
  /// As in `MoeOptions`.
  bool same_tokens = false;
};

class Linear;

/// One of several layers that take the same input, and the place for its result.
struct LinearOutput {
  const Linear& layer;
  TensorView out;
};

/// A dense layer on CPUs, sliced by its outputs over a team: out = x times the transpose of the weight, plus its bias.
/// With one release and instruction set, a token's output depends on that token and the weight alone. Copies share the
/// memory.
class SYMFUSE_API Linear {
 public:
  /// Collective. `weight` is [outputs, inputs] in any format. Only this PE's rows of it are read, and it may be freed
  /// afterwards.
  Linear(const Team& team, const Weight& weight, const LinearConfig& config = {});

  /// Collective. Each PE brings its own tokens, which may be none. `out` [tokens, outputs] and `x` [tokens, inputs]
  /// have contiguous rows and do not overlap. Each is fp32, fp16 or bf16, alike on all PEs.
  void forward(const TensorView& out, const ConstTensorView& x, const LinearOptions& options = {}) const;

  /// `forward` for 1 to 64 layers of one team, such as q, k and v, with the exchanges of one. Their outputs have one
  /// type.
  static void forward_together(std::span<const LinearOutput> outputs, const ConstTensorView& x,
                               const LinearOptions& options = {});
  static void forward_together(std::initializer_list<LinearOutput> outputs, const ConstTensorView& x,
                               const LinearOptions& options = {}) {
    forward_together(std::span(outputs.begin(), outputs.size()), x, options);
  }

  /// As `GroupedMatmul::unpack`, and not collective. `first_row` counts in the whole matrix, and the rows must be among
  /// this PE's `local_rows`.
  void unpack(const TensorView& out, std::int64_t first_row) const;

  /// [outputs, inputs] of the whole matrix.
  Dims shape() const;
  /// The size of this PE's packed slice.
  std::int64_t weight_bytes() const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

}  // namespace symfuse
