// The checks that formats share, and the way from a checked weight to one of its matrices.

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/errors.h"
#include "kernels/formats/readers.h"

namespace symfuse::detail {
namespace {

/// Longer than any matrix, and short enough to add to a size.
constexpr int64_t kLongestGroup = int64_t{1} << 56;

template <class T>
T load_unaligned(const std::byte* from) {
  T value;
  std::memcpy(static_cast<void*>(&value), from, sizeof value);
  return value;
}

}  // namespace

float Grid::real(int64_t row, int64_t column) const {
  if (type == DType::kFloat32) return load_unaligned<float>(at(row, column));
  if (type == DType::kFloat16) return static_cast<float>(load_unaligned<Float16>(at(row, column)));
  return static_cast<float>(load_unaligned<BFloat16>(at(row, column)));
}

int64_t Grid::integer(int64_t row, int64_t column) const {
  if (type == DType::kInt64) return load_unaligned<int64_t>(at(row, column));
  if (type == DType::kInt32) return load_unaligned<std::int32_t>(at(row, column));
  return type == DType::kInt8 ? int64_t{load_unaligned<std::int8_t>(at(row, column))} : int64_t{bits(row, column)};
}

std::uint32_t Grid::bits(int64_t row, int64_t column) const {
  const int64_t size = size_of(type);
  if (size == 1) return load_unaligned<std::uint8_t>(at(row, column));
  return size == 2 ? load_unaligned<std::uint16_t>(at(row, column)) : load_unaligned<std::uint32_t>(at(row, column));
}

Grid grid_of(const ConstTensorView& view, int first_axis) {
  const auto stride = [&](int axis) {
    return axis < view.rank() && view.size(axis) > 1 ? view.stride(axis) * size_of(view.dtype()) : 0;
  };
  if (std::ranges::count(view.shape(), 0) > 0) return {nullptr, view.dtype()};
  return {static_cast<const std::byte*>(view.data()), view.dtype(), stride(first_axis), stride(first_axis + 1)};
}

bool Matrix::is_gguf() const { return format != nullptr && format->info.block_bytes > 0 && scales.data == nullptr; }
bool Matrix::is_wired() const { return is_gguf() && format->wiring != nullptr; }

Stage Matrix::blank_stage(int64_t output) const {
  Stage stage{};
  if (format->scale_of != nullptr) stage.scales.bits[0] = std::bit_cast<std::uint32_t>(format->scale_of(*this, output));
  return stage;
}

Stack::Stack(const Weight& given, const Expected& wanted)
    : weight(given), expected(wanted), format(&format_of(wanted.name, given, wanted.quantize)), kind{} {
  for_each_view(weight, [&](std::string_view part, const ConstTensorView& view) {
    if (!view.device().is_cpu()) check_device(name_of_part(part), view, expected.device);
  });
  name_of(expected.arithmetic);
  require(weight.inputs == 0 || weight.inputs == expected.inputs, "{} is {}, expected {}", name_of_part("inputs"),
          weight.inputs, expected.inputs);
  if (is_given(weight.global_scale)) {
    const std::string name = name_of_part("global_scale");
    require(!weight.format.empty(), "{} is given, which only weights with a format take", name);
    const int axis = stacked({}).rank();
    const bool shared = weight.global_scale.rank() <= axis || weight.global_scale.size(axis) == 1;
    check_part("global_scale", weight.global_scale, {shared ? 1 : expected.outputs});
    check_compute_float(name, weight.global_scale.dtype());
  }
  if (is_given(weight.bias)) {
    check_shape(name_of_part("bias"), weight.bias, stacked({expected.outputs}));
    check_compute_float(name_of_part("bias"), weight.bias.dtype());
  }
  kind.layout = format->check(*this);
  kind.scaled = kind.scaled || is_given(weight.global_scale);
  kind.biased = is_given(weight.bias);
  kind.ordered = is_given(weight.group_index);
}

Matrix Stack::matrix(int64_t expert) const {
  Matrix matrix{.format = format,
                .inputs = expected.inputs,
                .data = grid(weight.data, expert),
                .output_scales = grid(weight.global_scale, expert),
                .bias = grid(weight.bias, expert),
                .scales = grid(weight.scales, expert),
                .zero_points = grid(weight.zero_points, expert),
                .group_size = weight.group_size,
                .group_outputs = weight.group_outputs,
                .name = expected.experts ? fmt::format("{}[{}]", expected.name, expert) : std::string(expected.name)};
  if (!kind.ordered) return matrix;
  const auto group_of = [groups = grid(weight.group_index, expert)](int64_t input) { return groups.integer(input); };
  matrix.order.resize(expected.inputs);
  std::iota(matrix.order.begin(), matrix.order.end(), 0);
  std::ranges::stable_sort(matrix.order, {}, group_of);
  if (std::ranges::is_sorted(matrix.order)) matrix.order.clear();
  return matrix;
}

std::string Stack::name_of_part(std::string_view part) const {
  return fmt::format("{}{}{}", expected.name, part.empty() ? "" : ".", part);
}

Dims Stack::stacked(const Dims& shape) const {
  if (!expected.experts) return shape;
  std::vector<int64_t> sizes = {*expected.experts};
  sizes.insert(sizes.end(), shape.begin(), shape.end());
  return Dims(sizes);
}

Grid Stack::grid(const ConstTensorView& view, int64_t expert) const {
  Grid grid = grid_of(view, expected.experts ? 1 : 0);
  if (grid.data != nullptr && expert > 0) grid.data = row_of(view, expert);
  return grid;
}

void Stack::check_part(std::string_view part, const ConstTensorView& view, const Dims& shape) const {
  const Dims full = stacked(shape);
  require(is_given(view), "{} is missing: {} needs it, of shape {}", name_of_part(part), format->info.name,
          to_string(full));
  const bool shortened = view.rank() >= stacked({}).rank() && view.rank() < full.rank() &&
                         std::equal(view.shape().begin(), view.shape().end(), full.begin()) &&
                         std::all_of(full.begin() + view.rank(), full.end(), [](int64_t size) { return size == 1; });
  check_shape(name_of_part(part), view, shortened ? view.shape() : full);
}

void Stack::check_codes(int64_t bits, std::initializer_list<DType> types) const {
  const DType type = weight.data.dtype();
  if (std::ranges::count(types, type) == 0) {
    std::string names;
    for (const DType each : types) names += fmt::format("{}{}", names.empty() ? "" : " or ", name_of(each));
    fail(ErrorCode::kInvalidArgument, "{} is {}, expected {} for {}", expected.name, name_of(type), names,
         format->info.name);
  }
  const Dims shape = stacked({expected.outputs, ceil_div(expected.inputs * bits, 8 * size_of(type))});
  require(weight.data.shape() == shape, "{} has shape {}, expected {}: {} inputs of {} bits in {}", expected.name,
          to_string(weight.data.shape()), to_string(shape), expected.inputs, bits, name_of(type));
  check_view(expected.name, weight.data, shape.rank());
}

void Stack::check_blocks() const {
  const auto [name, inputs, bytes] = format->info;
  require(weight.data.dtype() == DType::kUInt8, "{} is {}, expected the uint8 of {} blocks", expected.name,
          name_of(weight.data.dtype()), name);
  require(expected.inputs % inputs == 0, "{} has {} inputs, expected whole {} blocks of {}", expected.name,
          expected.inputs, name, inputs);
  const Dims shape = stacked({expected.outputs, expected.inputs / inputs * bytes});
  require(weight.data.shape() == shape, "{} has shape {}, expected {}: a row of {} inputs is {} {} blocks of {} bytes",
          expected.name, to_string(weight.data.shape()), to_string(shape), expected.inputs, expected.inputs / inputs,
          name, bytes);
  check_view(expected.name, weight.data, shape.rank());
  const int64_t stride = weight.data.stride(shape.rank() - 1);
  require(stride == 1 || std::ranges::count(shape, 0) > 0,
          "{} has a stride of {} along its rows, which must be contiguous", expected.name, stride);
}

Dims Stack::shape_of_scales() const {
  const auto length = [&](int axis) { return axis < weight.scales.rank() ? weight.scales.size(axis) : 1; };
  const int first = expected.experts ? 1 : 0;
  return {length(first), length(first + 1)};
}

int Stack::check_groups() {
  int64_t& size = weight.group_size;
  int64_t& outputs = weight.group_outputs;
  require(size >= 0 && (size % kSmallestGroup == 0 || size >= expected.inputs),
          "{} is {}, expected a multiple of {}, or 0 for whole rows", name_of_part("group_size"), size, kSmallestGroup);
  require(outputs >= 0, "{} is {}, expected 0 or more", name_of_part("group_outputs"), outputs);
  const Dims given = shape_of_scales();
  require(size > 0 || given[1] == 1, "{} has shape {}, so {} must say how many inputs share a scale",
          name_of_part("scales"), to_string(weight.scales.shape()), name_of_part("group_size"));
  // An axis that all share has length 1, even if there are none to share it.
  const bool for_all_outputs = outputs == 0 && is_given(weight.scales) && given[0] == 1;
  const Dims shape{for_all_outputs ? 1 : ceil_div(expected.outputs, std::clamp<int64_t>(outputs, 1, kLongestGroup)),
                   size == 0 ? 1 : ceil_div(expected.inputs, std::min(size, kLongestGroup))};
  try {
    check_part("scales", weight.scales, shape);
  } catch (const Error& error) {
    fail(error.code(), "{} (group_outputs is {} and group_size is {})", error.what(), outputs, size);
  }
  outputs = for_all_outputs ? kLongestGroup : std::clamp<int64_t>(outputs, 1, kLongestGroup);
  size = size == 0 ? kLongestGroup : std::min(size, kLongestGroup);
  return stored_group(size, expected.inputs);
}

void Stack::refuse_all_but(std::initializer_list<std::string_view> used) const {
  const std::pair<std::string_view, bool> parts[] = {{"scales", is_given(weight.scales)},
                                                     {"group_size", weight.group_size != 0},
                                                     {"group_outputs", weight.group_outputs != 0},
                                                     {"zero_points", is_given(weight.zero_points)},
                                                     {"group_index", is_given(weight.group_index)}};
  for (const auto& [part, given] : parts) {
    require(!given || std::ranges::count(used, part) > 0, "{} is given, which {} does not take", name_of_part(part),
            weight.format.empty() ? "a weight without a format" : weight.format);
  }
}

WeightKind::WeightKind(const Stack& stack) : kind(stack.kind) {
  stack.format->info.name.copy(format.data(), format.size() - 1);
}

std::string to_string(const WeightKind& weight) {
  std::string text = weight.format.data();
  if (const auto* coding = std::get_if<Coding>(&weight.kind.layout)) {
    constexpr std::string_view kScales[kKindsOfFactors] = {"",     "fp32",  "fp16", "bf16",  "e8m0",
                                                           "e4m3", "ue4m3", "int8", "4-bit", "odd"};
    text += fmt::format(" + {} scales for each {}", kScales[static_cast<int>(coding->scales)], coding->group);
    if (coding->offsets == Factor::kZeroPoints) text += " + zero_points";
  }
  if (weight.kind.ordered) text += " + group_index";
  if (weight.kind.scaled) text += " + a scale for each output";
  return weight.kind.biased ? text + " + bias" : text;
}

Expected expect_own_shape(std::string_view name, const Weight& weight, bool stacked) {
  const Format& format = format_of(name, weight, Quantization::kNone);
  const int last = stacked ? 2 : 1;
  check_view(name, weight.data, last + 1);
  require(weight.inputs >= 0 && weight.inputs <= kLongestGroup, "{}.inputs is {}, expected 0 to 2^56", name,
          weight.inputs);
  const int64_t length = weight.data.size(last);
  int64_t inputs = length;
  if (format.bits > 0 && (is_given(weight.scales) || format.info.block_bytes == 0)) {
    inputs = length * size_of(weight.data.dtype()) * (8 / format.bits);
  } else if (format.info.block_bytes > 0 && weight.data.dtype() == DType::kUInt8) {
    require(length % format.info.block_bytes == 0, "{} has rows of {} bytes, expected whole {} blocks of {} bytes",
            name, length, format.info.name, format.info.block_bytes);
    inputs = length / format.info.block_bytes * format.info.block_inputs;
  }
  return {name, stacked ? std::optional(weight.data.size(0)) : std::nullopt, weight.data.size(last - 1),
          weight.inputs > 0 ? weight.inputs : inputs};
}

void for_each_view(const Weight& weight, FunctionRef<void(std::string_view, const ConstTensorView&)> visit) {
  visit("", weight.data);
  visit("scales", weight.scales);
  visit("zero_points", weight.zero_points);
  visit("group_index", weight.group_index);
  visit("global_scale", weight.global_scale);
  visit("bias", weight.bias);
}

bool is_given(const Weight& weight) {
  bool given = false;
  for_each_view(weight,
                [&](std::string_view /*part*/, const ConstTensorView& view) { given = given || is_given(view); });
  return given;
}

}  // namespace symfuse::detail
