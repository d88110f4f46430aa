#include <algorithm>
#include <array>

#include "base/errors.h"
#include "kernels/formats/readers.h"

namespace symfuse {
namespace detail {
namespace {

constexpr std::array kNamedFormats = {
    &kQ8_0,  &kQ4_0,   &kQ4_1,  &kQ5_0,   &kQ5_1,  &kIq4Nl, &kQ2K,    &kQ3K,  &kQ4K,        &kQ5K,  &kQ6K,
    &kIq4Xs, &kIq1S,   &kIq1M,  &kIq2Xxs, &kIq2Xs, &kIq2S,  &kIq3Xxs, &kIq3S, &kQ1_0,       &kQ2_0, &kTq1_0,
    &kTq2_0, &kF8E4m3, &kMxfp4, &kNvfp4,  &kF32,   &kF16,   &kBf16,   &kInt4, &kInt8Groups, &kFp8,  &kMxfp8,
};

/// By `Quantization`.
constexpr std::array kFormatsOfFloats = {&kPlainFloats, &kToInt8, &kToQ8_0, &kToQ4_0, &kToFp8};

}  // namespace

const Format& quantizer(Quantization quantize) {
  const auto index = static_cast<std::size_t>(quantize);
  require(index < kFormatsOfFloats.size(), "{} is not a quantization", static_cast<int>(quantize));
  return *kFormatsOfFloats[index];
}

std::string_view name_of(Arithmetic arithmetic) {
  require(arithmetic == Arithmetic::kStandard || arithmetic == Arithmetic::kNarrow, "{} is not an arithmetic",
          static_cast<int>(arithmetic));
  return arithmetic == Arithmetic::kNarrow ? "narrow" : "standard";
}

const Format& format_of(std::string_view name, const Weight& weight, Quantization quantize) {
  if (weight.format.empty()) return weight.data.dtype() == DType::kInt8 ? kPlainInt8 : quantizer(quantize);
  std::string names;
  for (const Format* format : kNamedFormats) {
    if (format->info.name == weight.format) return *format;
    names += fmt::format("{}{}", names.empty() ? "" : ", ", format->info.name);
  }
  fail(ErrorCode::kInvalidArgument, "{} has the format '{}', expected one of {}", name, weight.format, names);
}

}  // namespace detail

std::span<const FormatInfo> weight_formats() {
  static const auto all = [] {
    std::array<FormatInfo, detail::kNamedFormats.size()> infos;
    std::ranges::transform(detail::kNamedFormats, infos.begin(), &detail::Format::info);
    return infos;
  }();
  return all;
}

}  // namespace symfuse
