#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "symfuse/export.h"
#include "symfuse/tensor.h"

namespace symfuse {

/// A matrix [outputs, inputs] as a checkpoint holds it, or a stack of them: then every view has the experts as one more
/// axis in front. Views may have any strides, except that the bytes of a GGUF row are contiguous. docs/formats.md says
/// what each format takes; a field that it has no use for is an error. So is, on packing, a value that is not finite.
struct Weight {
  /// Without a `format`: floats, or int8 with a scale for each output. For [inputs, outputs], pass `view.transposed()`.
  /// With one: the codes of each output, packed along the inputs.
  ConstTensorView data{};
  /// For int8 without a `format`: fp32 [outputs]. Otherwise [groups of outputs, groups of inputs], where trailing axes
  /// of length 1 may be left out.
  ConstTensorView scales{};
  /// One of `weight_formats()`, such as "q4_k", "int4" or "fp8".
  std::string format{};
  /// The inputs that share a scale: a multiple of 16, or 0 for all. The last group may be shorter.
  std::int64_t group_size = 0;
  /// The outputs that share a scale. It may be 0 if each has its own, or all have one.
  std::int64_t group_outputs = 0;
  /// Integers in the shape of `scales`: the code that stands for zero. By default the middle one.
  ConstTensorView zero_points{};
  /// GPTQ's `g_idx`, integers [inputs]: the group of each input, if groups are not runs.
  ConstTensorView group_index{};
  /// A further factor, [] or [outputs], as NVFP4 has one.
  ConstTensorView global_scale{};
  /// [outputs], added to the product.
  ConstTensorView bias{};
  /// Needed only if a row of `data` ends in unused codes, and nothing else gives the number of inputs.
  std::int64_t inputs = 0;
};

/// What float weights become as they are packed. Weights that are quantized already stay as they are.
enum class Quantization {
  kNone,
  kInt8,  ///< int8 with a scale for each output.
  kQ8_0,  ///< GGUF's: int8 with an fp16 scale for each 32 inputs.
  kQ4_0,  ///< GGUF's: 4 bits with an fp16 scale for each 32 inputs.
  kFp8,   ///< e4m3 with an fp32 scale for each 128 inputs.
};

/// How much a layer rounds on the way to its result. docs/api.md gives both to the bit.
enum class Arithmetic {
  /// Activations stay floats unless `quantize_activations` is set, and only the final result is rounded to fp16.
  kStandard,
  /// Faster, and all that GPUs have for int8 and fp16. Weights that are int8 with a scale for each output meet
  /// activations in int8 with one scale for a row, so an outlier costs its whole row precision. An fp16 layer keeps its
  /// experts' values in fp16, where they overflow above 65504.
  kNarrow,
};

struct FormatInfo {
  std::string_view name;
  /// GGUF holds this many inputs in this many bytes. Both are 0 if GGUF has no such type.
  std::int64_t block_inputs = 0;
  std::int64_t block_bytes = 0;
};

/// Every value of `Weight::format`. Later releases may add more.
SYMFUSE_API std::span<const FormatInfo> weight_formats();

/// The shape of the values of a matrix or a stack: [outputs, inputs] or [experts, outputs, inputs].
SYMFUSE_API Dims shape_of(const Weight& weight);

/// Writes those values, after `quantize` and without the bias, to `out`, which is fp32 with contiguous rows. It is for
/// checking results: it runs on the calling thread, and operators do not need it.
SYMFUSE_API void dequantize(const TensorView& out, const Weight& weight, Quantization quantize = Quantization::kNone);

}  // namespace symfuse
