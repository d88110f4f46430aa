#pragma once

// A format checks a `Weight` and reads it. Everything else sees only the `Layout` that it declares.

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/function_ref.h"
#include "base/tensors.h"
#include "kernels/formats/coding.h"
#include "kernels/formats/wiring.h"
#include "symfuse/limits.h"
#include "symfuse/weight.h"

namespace symfuse::detail {

/// Weights that are multiplied as they are: floats, or in the narrow arithmetic, int8 with a scale for each output.
struct Dense {
  DType type;

  bool operator==(const Dense&) const = default;
};

using Layout = std::variant<Dense, Coding>;

/// What the packed form of a matrix depends on. All matrices of a stack share it.
struct MatrixKind {
  Layout layout;
  bool scaled = false;   ///< Each output has a scale.
  bool biased = false;   ///< And a bias.
  bool ordered = false;  ///< Groups need not be runs of inputs.

  bool operator==(const MatrixKind&) const = default;
};

/// Up to two axes of the caller's memory. Strides are in bytes, and 0 along an axis that was left out.
struct Grid {
  const std::byte* data = nullptr;
  DType type = DType::kUInt8;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  const std::byte* at(int64_t row, int64_t column = 0) const {
    return data + row * row_stride + column * column_stride;
  }
  float real(int64_t row, int64_t column = 0) const;
  int64_t integer(int64_t row, int64_t column = 0) const;
  /// An element as it is stored, or its low 4 bytes.
  std::uint32_t bits(int64_t row, int64_t column) const;
};

/// The axes of `view` from `first_axis` on.
Grid grid_of(const ConstTensorView& view, int first_axis = 0);

struct Format;

/// One matrix of a checked weight.
struct Matrix {
  const Format* format;
  int64_t inputs;
  Grid data;
  Grid output_scales{};
  Grid bias{};
  Grid scales{};
  Grid zero_points{};
  int64_t group_size = 0;
  int64_t group_outputs = 0;
  /// The inputs, sorted by group, if they are not so already. Stages follow this order.
  std::vector<std::int32_t> order{};
  /// "gate_up[3]". A matrix without one is no weight but an operand, whose values may be anything.
  std::string name{};

  /// Whether its rows are a GGUF type's blocks, and whether its format's `wiring` describes them.
  bool is_gguf() const;
  bool is_wired() const;
  /// For a `Coding`: what each stage of `output` is read into.
  Stage blank_stage(int64_t output) const;
};

/// Every `step`-th output of a matrix from `first` on.
struct Outputs {
  int64_t first;
  int64_t step;
  int64_t count;

  int64_t operator[](int64_t index) const { return first + index * step; }
};

/// What a caller knows of a weight before it is checked.
struct Expected {
  std::string_view name;
  std::optional<int64_t> experts;  ///< None for a single matrix.
  int64_t outputs;
  int64_t inputs;
  Quantization quantize = Quantization::kNone;
  Arithmetic arithmetic = Arithmetic::kStandard;
  std::optional<DType> float_type{};  ///< What floats without a format must be, if anything.
  Device device{};                    ///< Where views may be, besides the host.
  /// The outputs that the caller takes, if not all. No other's memory is read.
  std::optional<Outputs> read{};
};

/// A weight that has been checked. Its format has filled in what the caller left to defaults.
struct Stack {
  /// Throws an error that names the tensor and what was expected.
  Stack(const Weight& given, const Expected& wanted);

  int64_t experts() const { return expected.experts.value_or(1); }
  Outputs read() const { return expected.read.value_or(Outputs{0, 1, expected.outputs}); }
  Matrix matrix(int64_t expert) const;

  // For formats.

  /// "gate_up.scales".
  std::string name_of_part(std::string_view part) const;
  /// `shape` behind the experts' axis, if there is one.
  Dims stacked(const Dims& shape) const;
  Grid grid(const ConstTensorView& view, int64_t expert) const;
  /// Checks a view's shape, of which trailing axes of length 1 may be left out.
  void check_part(std::string_view part, const ConstTensorView& view, const Dims& shape) const;
  /// Checks that `data` has rows of `bits` for each input, in whole elements of one of `types`.
  void check_codes(int64_t bits, std::initializer_list<DType> types) const;
  /// Checks that `data` has rows of the format's GGUF blocks.
  void check_blocks() const;
  /// Checks the shape of `scales`, fills in the groups' sizes, and returns the largest `Coding::group` that fits them.
  int check_groups();
  /// [groups of outputs, groups of inputs], as `scales` has them.
  Dims shape_of_scales() const;
  /// Refuses those of scales, group_size, group_outputs, zero_points and group_index that are given but not `used`.
  void refuse_all_but(std::initializer_list<std::string_view> used) const;

  Weight weight;
  Expected expected;
  const Format* format;
  MatrixKind kind;
  /// The one type of rows that it multiplies, if it does not take all floats.
  std::optional<DType> row_type;
};

/// What a stack is, as plain bytes that PEs can exchange.
struct WeightKind {
  WeightKind() = default;
  explicit WeightKind(const Stack& stack);
  bool operator==(const WeightKind&) const = default;

  MatrixKind kind;
  std::array<char, 16> format{};
};

/// "int4 + fp16 scales for each 128 + bias".
std::string to_string(const WeightKind& weight);

struct Format {
  FormatInfo info;
  /// Checks what is particular to the format.
  Layout (*check)(Stack& stack);
  /// For a `Coding` that is not wired: fills a blank stage with `inputs` of `output`, which begin at a multiple of
  /// `kStageInputs`.
  void (*read)(const Matrix& matrix, int64_t output, Range inputs, Stage& stage) = nullptr;
  /// Of a code, where scales lie apart from the codes.
  int bits = 0;
  /// The scale of a whole output, where reading needs it first. A blank stage has it, and is otherwise zero.
  float (*scale_of)(const Matrix& matrix, int64_t output) = nullptr;
  /// For GGUF's blocks: the way from a stage's worth of them to a `Stage`, or else the reverse of `read`.
  Wiring (*wiring)() = nullptr;
  void (*write)(std::byte* blocks, const Stage& stage) = nullptr;

  /// Where the blocks of these inputs lie in a row.
  Range bytes_of(Range inputs) const {
    return {inputs.first / info.block_inputs * info.block_bytes, inputs.count / info.block_inputs * info.block_bytes};
  }
};

/// What reads `weight`. It throws if there is no such format.
const Format& format_of(std::string_view name, const Weight& weight, Quantization quantize);

/// The format that reads floats and makes them into `quantize`. It throws if that is no `Quantization`.
const Format& quantizer(Quantization quantize);

/// "standard" or "narrow". It throws if that is no `Arithmetic`.
std::string_view name_of(Arithmetic arithmetic);

/// Throws an error that names the first value of `outputs` that is not finite, if there is one. It is slow.
void check_finite(const Matrix& matrix, const Layout& layout, Outputs outputs);

/// For callers who have only the weight to go by. It must be a stack, or must not be, as `stacked` says.
Expected expect_own_shape(std::string_view name, const Weight& weight, bool stacked);

/// Calls `visit(part, view)` for each view of `weight`. The part of `data` has no name.
void for_each_view(const Weight& weight, FunctionRef<void(std::string_view, const ConstTensorView&)> visit);

/// Whether any of `weight` is given.
bool is_given(const Weight& weight);

}  // namespace symfuse::detail
