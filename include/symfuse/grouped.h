#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "symfuse/export.h"
#include "symfuse/team.h"
#include "symfuse/weight.h"

namespace symfuse {

struct GroupedOptions {
  Quantization quantize = Quantization::kNone;
  /// As in `MoeConfig`.
  bool quantize_activations = false;
  Arithmetic arithmetic = Arithmetic::kStandard;
};

/// One matrix for each of this PE's experts, packed. It is the product of `MoeLayer` on its own, for experts of other
/// kinds, between `dispatch` and `combine`. Nothing here is collective, and it runs on CPUs. Copies share the memory.
class SYMFUSE_API GroupedMatmul {
 public:
  /// `weight` is a stack, and may be freed afterwards. Its matrices may have no outputs, as a PE's slice may.
  GroupedMatmul(const Team& team, const Weight& weight, const GroupedOptions& options = {});

  /// Takes one or more matrices one by one: `matrix(i)` returns views that stay valid until it is called again.
  static GroupedMatmul load(const Team& team, std::int64_t experts, const std::function<Weight(std::int64_t)>& matrix,
                            const GroupedOptions& options = {});

  /// out[r] = matrix[i] rows[r] + bias[i], for r in [expert_offsets[i], expert_offsets[i + 1]). The offsets rise from 0
  /// to the number of rows. `out` [rows, outputs] and `rows` [rows, inputs] are fp32, fp16 or bf16, have contiguous
  /// rows and do not overlap. A row's bits depend on that row and its matrix alone.
  void forward(const TensorView& out, const ConstTensorView& rows, std::span<const std::int64_t> expert_offsets) const;

  /// Gives back rows of an expert's matrix that came as a GGUF type, from `first_row` on, in that type and with the
  /// same values. `out` is uint8 [rows, bytes of a row]. A `global_scale` or a `bias` is no part of them.
  void unpack(const TensorView& out, std::int64_t expert, std::int64_t first_row = 0) const;

  /// [experts, outputs, inputs].
  Dims shape() const;
  std::int64_t weight_bytes() const;

 private:
  friend class MoeLayer;
  class Impl;
  explicit GroupedMatmul(std::shared_ptr<const Impl> impl);
  std::shared_ptr<const Impl> impl_;
};

}  // namespace symfuse
