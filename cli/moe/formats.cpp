#include "moe/formats.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "usage_error.h"

namespace symfuse::cli {
namespace {

using Matrices = MoeInputs::Matrices;

/// A format whose scales lie apart from its codes, with the groups that checkpoints mostly have.
struct Grouped {
  enum class Codes { kNibbles, kInt8, kE4m3 };
  enum class Scales { kFloat, kE8m0, kE4m3 };

  std::string_view name;
  Codes codes;
  float code_deviation;  ///< Of the values of uniformly random codes.
  Scales scales;
  int64_t group_outputs;
  int64_t group_size;
};

// GGUF has nvfp4 too, but e4m3 scales as small as weights are need a global one beside them.
constexpr Grouped kGrouped[] = {{"int4", Grouped::Codes::kNibbles, 4.6F, Grouped::Scales::kFloat, 1, 128},
                                {"int8_groups", Grouped::Codes::kInt8, 74, Grouped::Scales::kFloat, 1, 128},
                                {"fp8", Grouped::Codes::kE4m3, 100, Grouped::Scales::kFloat, 128, 128},
                                {"mxfp8", Grouped::Codes::kE4m3, 100, Grouped::Scales::kE8m0, 1, 32},
                                {"nvfp4", Grouped::Codes::kNibbles, 2.9F, Grouped::Scales::kE4m3, 1, 16}};

const Grouped* find_grouped(std::string_view format) {
  const auto* found = std::ranges::find(kGrouped, format, &Grouped::name);
  return found == std::end(kGrouped) ? nullptr : found;
}

const FormatInfo& gguf_type(std::string_view format) {
  const std::span<const FormatInfo> all = weight_formats();
  const auto found = std::ranges::find(all, format, &FormatInfo::name);
  if (found == all.end() || found->block_inputs == 0) throw UsageError("cannot make random weights in {}", format);
  return *found;
}

int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

Array random_array(DType type, const Dims& shape, Random& random, float deviation = 1) {
  Array array(type, shape);
  array.randomize(random.next(), 0, deviation);
  return array;
}

Array random_codes(Grouped::Codes kind, Dims shape, Random& random) {
  if (kind == Grouped::Codes::kNibbles) shape[2] = ceil_div(shape[2], 2);
  Array codes = random_array(kind == Grouped::Codes::kInt8 ? DType::kInt8 : DType::kUInt8, shape, random);
  if (kind == Grouped::Codes::kE4m3) {
    const auto is_nan = [](std::uint8_t code) { return (code & 0x7f) == 0x7f; };
    std::replace_if(codes.data<std::uint8_t>(), codes.data<std::uint8_t>() + codes.count(), is_nan, 0);
  }
  return codes;
}

Array bytes_from(int first, int choices, const Dims& shape, Random& random) {
  Array bytes(DType::kUInt8, shape);
  std::generate_n(bytes.data<std::uint8_t>(), bytes.count(), [&] { return first + random.next() % choices; });
  return bytes;
}

Matrices random_groups(const Grouped& format, const Dims& shape, float deviation, Random& random) {
  Matrices matrices{.data = random_codes(format.codes, shape, random), .format = std::string(format.name)};
  if (format.codes == Grouped::Codes::kNibbles && shape[2] % 2 != 0) matrices.inputs = shape[2];
  const Dims grid{shape[0], ceil_div(shape[1], format.group_outputs), ceil_div(shape[2], format.group_size)};
  const float scale = deviation / format.code_deviation;
  switch (format.scales) {
    case Grouped::Scales::kFloat:
      matrices.scales = random_array(DType::kFloat32, grid, random, scale);
      matrices.group_size = format.group_size;
      matrices.group_outputs = format.group_outputs;
      break;
    case Grouped::Scales::kE8m0:
      matrices.scales = bytes_from(127 + std::ilogb(scale), 2, grid, random);  // The powers of two on either side.
      break;
    case Grouped::Scales::kE4m3:
      matrices.scales = bytes_from(0x30, 16, grid, random);  // From 1/2 to nearly 2.
      matrices.global_scale = random_array(DType::kFloat32, {shape[0]}, random, scale);
      break;
  }
  return matrices;
}

/// Blocks of random bytes, one after another, that turn out to hold values of about the right size. This takes no
/// knowledge of a layout. In every type at least one draw in a few hundred is kept.
std::vector<std::byte> random_pool(const FormatInfo& type, float deviation, Random& random) {
  constexpr int64_t kDraws = 1024;
  constexpr int64_t kMostRounds = 256;
  constexpr int64_t kEnoughBlocks = 128;
  const Array values(DType::kFloat32, {kDraws, type.block_inputs});
  std::vector<std::byte> pool;
  for (int64_t round = 0; round < kMostRounds && std::ssize(pool) < kEnoughBlocks * type.block_bytes; ++round) {
    const Array blocks = random_array(DType::kUInt8, {kDraws, type.block_bytes}, random);
    dequantize(values.view(), {.data = blocks.view(), .format = std::string(type.name)});
    for (int64_t draw = 0; draw < kDraws; ++draw) {
      const float* const first = values.data<float>() + draw * type.block_inputs;
      const float squares = std::inner_product(first, first + type.block_inputs, first, 0.0F);
      const float size = std::sqrt(squares / static_cast<float>(type.block_inputs)) / deviation;
      if (!(size >= 0.5F && size <= 1.5F)) continue;  // NaN fails too.
      std::ranges::copy(blocks.bytes().subspan(draw * type.block_bytes, type.block_bytes), std::back_inserter(pool));
    }
  }
  if (pool.empty()) throw UsageError("found no block of {} with values near {:.1e}", type.name, deviation);
  return pool;
}

Array random_blocks(const FormatInfo& type, const Dims& shape, float deviation, Random& random) {
  const std::vector<std::byte> pool = random_pool(type, deviation, random);
  const std::uint64_t choices = pool.size() / type.block_bytes;
  Array blocks(DType::kUInt8, {shape[0], shape[1], shape[2] / type.block_inputs * type.block_bytes});
  for (int64_t byte = 0; byte < blocks.count(); byte += type.block_bytes) {
    std::copy_n(&pool[random.next() % choices * type.block_bytes], type.block_bytes, &blocks.bytes()[byte]);
  }
  return blocks;
}

bool has_integer_codes(const std::string& format) {
  const Grouped* const grouped = find_grouped(format);
  return grouped != nullptr ? grouped->codes != Grouped::Codes::kE4m3 : gguf_type(format).block_inputs > 1;
}

}  // namespace

Encoding encoding_of(const MoeFlags& flags) {
  if (flags.int8()) return Encoding::kInt8Rows;
  const bool quantized = flags.quantize_activations && flags.has_format() && has_integer_codes(flags.weights);
  return quantized ? Encoding::kInt8Blocks : Encoding::kFloats;
}

void check_width(const std::string& format, std::string_view flag, int64_t inputs) {
  const int64_t block = find_grouped(format) != nullptr ? 1 : gguf_type(format).block_inputs;
  if (inputs % block != 0) throw UsageError("{} is {}, but {} needs a multiple of {}", flag, inputs, format, block);
}

double bytes_per_weight(const std::string& format) {
  if (const Grouped* const grouped = find_grouped(format)) return grouped->codes == Grouped::Codes::kNibbles ? 0.5 : 1;
  const FormatInfo& type = gguf_type(format);
  return static_cast<double>(type.block_bytes) / static_cast<double>(type.block_inputs);
}

Matrices random_in_format(const std::string& format, const Dims& shape, float deviation, Random random) {
  if (const Grouped* const grouped = find_grouped(format)) return random_groups(*grouped, shape, deviation, random);
  const FormatInfo& type = gguf_type(format);
  if (type.block_inputs > 1 || type.block_bytes == 1)
    return {.data = random_blocks(type, shape, deviation, random), .format = format};
  const DType floats = format == "f32" ? DType::kFloat32 : format == "f16" ? DType::kFloat16 : DType::kBFloat16;
  return {.data = random_array(floats, shape, random, deviation), .format = format};
}

}  // namespace symfuse::cli
