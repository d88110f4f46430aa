#pragma once

// The arguments of the fused matmuls, their checks and their opening exchanges, for CPUs and GPUs alike.

#include <array>
#include <memory>
#include <optional>
#include <string_view>

#include "kernels/formats/format.h"
#include "runtime/collective.h"
#include "runtime/gpu/devices.h"
#include "symfuse/matmul.h"

namespace symfuse::detail {

/// What all devices know of B. Each derives from it what stands behind its `PackedMatrix`.
struct PackedOperand {
  static const PackedOperand* of(const PackedMatrix& matrix) { return matrix.operand_.get(); }

  virtual ~PackedOperand() = default;
  virtual int64_t bytes() const { return 0; }

  /// Checks a `b` without a format, and notes its shape.
  void describe(const ConstTensorView& b, const ConstTensorView& scales);
  /// Checks a weight, which is B transposed, and notes its shape.
  Stack describe(const Weight& weight, Quantization quantize);

  std::optional<DType> type;  ///< Of A, unless any floats will do.
  int64_t depth = 0;
  int64_t columns = 0;
  Device device;
};

/// One PE's arguments to a fused matmul. B is either `b` or `packed`.
struct Operands {
  const TensorView& out;
  const ConstTensorView& a;
  const ConstTensorView* b;
  const PackedOperand* packed;
  const ConstTensorView& a_scales;
  const ConstTensorView& b_scales;
  Stream stream;
};

/// The matmuls of one type of device.
struct MatmulBackend {
  std::shared_ptr<PackedOperand> (*pack)(Job& job, const Weight& weight, const PackOptions& options);
  void (*reduce)(Collective& call, const Operands& operands, bool to_all);
  void (*gather)(Collective& call, const Operands& operands, const TensorView& gathered);
};

/// Checks all but `out`'s shape. Returns B: the packed one, or `unpacked`, which then describes it.
const PackedOperand& check_operands(const Operands& operands, PackedOperand& unpacked);

/// A device's part in opening a call: `check_operands`, and whatever else may fail.
using Prepare = FunctionRef<const PackedOperand&(Signature&)>;

/// Opens a matmul + reduce-scatter or all-reduce. Returns the bytes in a row of A on the PE where they are most.
int64_t open_reduce(Collective& call, const Operands& operands, bool to_all, Prepare prepare);

/// Where each PE's rows begin in the gathered A, and then their number.
using FirstRows = std::array<int64_t, kMaxPes + 1>;

/// Opens an all-gather + matmul. Returns the most rows that a PE has.
int64_t open_gather(Collective& call, const Operands& operands, const TensorView& gathered, FirstRows& first_row,
                    Prepare prepare);

/// The rows of a reduced product that `rank` is to have.
constexpr Range owned_rows(int64_t rows, int pes, int rank) {
  const int64_t each = ceil_div(rows, pes);
  return Range{0, rows}.part(rank * each, each);
}

}  // namespace symfuse::detail
