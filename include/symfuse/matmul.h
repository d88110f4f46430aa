#pragma once

#include <cstdint>
#include <memory>

#include "symfuse/export.h"
#include "symfuse/team.h"
#include "symfuse/tensor.h"
#include "symfuse/weight.h"

namespace symfuse {

namespace detail {
struct PackedOperand;
}

struct PackOptions {
  /// As in `MoeConfig`. With `kInt8`, `a` is int8 too.
  Quantization quantize = Quantization::kNone;
  bool quantize_activations = false;
};

/// The right-hand side of a product, packed once for this PE's kernels. Copies share the memory.
class SYMFUSE_API PackedMatrix {
 public:
  /// Not collective. `b` is floats [depth, columns] with any strides, and may be freed afterwards. If it is on a GPU,
  /// it is packed there, once all of that GPU's queued work is complete.
  PackedMatrix(const Team& team, const ConstTensorView& b, const PackOptions& options = {});

  /// The same for a matrix in any format. As checkpoints hold it, it is [columns, depth]: products are `a` times its
  /// transpose, plus its bias. Where PEs' products are added, so are their biases. int8 with a scale for each column
  /// takes an `a` that the caller has quantized; in the format "int8_groups", the same arrays take floats.
  static PackedMatrix from_weight(const Team& team, const Weight& weight, const PackOptions& options = {});

  std::int64_t weight_bytes() const;

 private:
  explicit PackedMatrix(std::shared_ptr<const detail::PackedOperand> operand);
  friend struct detail::PackedOperand;
  std::shared_ptr<const detail::PackedOperand> operand_;
};

struct MatmulOptions {
  /// With int8 operands only, in fp32: a scale for each row of `a`, and for each column of a `b` that is not packed.
  ConstTensorView a_scales{};
  ConstTensorView b_scales{};
  Stream stream{};
};

struct AllGatherMatmulOptions {
  ConstTensorView a_scales{};  ///< As in `MatmulOptions`.
  ConstTensorView b_scales{};
  /// If given, it receives every PE's `a`: [all rows, depth].
  TensorView gathered{};
  Stream stream{};
};

/// The rows of a product of `rows` that `matmul_reduce_scatter` leaves on this PE. Each PE in turn gets
/// ceil(rows / PEs) of them while they last.
SYMFUSE_API RowRange scattered_rows(const Team& team, std::int64_t rows);

// All three are collective. `a` and `b` are both fp32, fp16, bf16 or int8, and `out` is fp32, fp16 or bf16. A `b`
// that is packed in a format takes an `a` of any of the three float types. Any view may have any strides, but an output
// that overlaps another argument is an error. Products accumulate in fp32, or exactly for int8.

/// The sum over PEs of a [M, K] times b [K, N], added in fp32 in PE order and rounded once. `out` gets this PE's
/// `scattered_rows` of it. K may differ between PEs.
SYMFUSE_API void matmul_reduce_scatter(const Team& team, const TensorView& out, const ConstTensorView& a,
                                       const ConstTensorView& b, const MatmulOptions& options = {});
SYMFUSE_API void matmul_reduce_scatter(const Team& team, const TensorView& out, const ConstTensorView& a,
                                       const PackedMatrix& b, const MatmulOptions& options = {});

/// The same sum, whole, on every PE: `out` is [M, N].
SYMFUSE_API void matmul_all_reduce(const Team& team, const TensorView& out, const ConstTensorView& a,
                                   const ConstTensorView& b, const MatmulOptions& options = {});
SYMFUSE_API void matmul_all_reduce(const Team& team, const TensorView& out, const ConstTensorView& a,
                                   const PackedMatrix& b, const MatmulOptions& options = {});

/// Every PE's a [M, K], stacked in PE order, times this PE's b [K, N]. M and N may differ between PEs.
SYMFUSE_API void all_gather_matmul(const Team& team, const TensorView& out, const ConstTensorView& a,
                                   const ConstTensorView& b, const AllGatherMatmulOptions& options = {});
SYMFUSE_API void all_gather_matmul(const Team& team, const TensorView& out, const ConstTensorView& a,
                                   const PackedMatrix& b, const AllGatherMatmulOptions& options = {});

}  // namespace symfuse
