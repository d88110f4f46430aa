#include "kernels/cpu/topk/selector.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace symfuse::detail {
namespace {

constexpr int64_t kArrays = 6;

int64_t array_length(int64_t capacity) {
  return std::bit_ceil<std::uint32_t>(std::max<int64_t>(capacity, SelectArrays::kMinCapacity)) + kKeyBlock;
}

template <int64_t kBytes>
void gather_elements(std::byte* out, const std::byte* in, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(out + i * kBytes, in + i * stride * kBytes, kBytes);
}

}  // namespace

const TopkKernels& topk_kernels([[maybe_unused]] const KernelTable& table) {
#if defined(__x86_64__)
  if (&table != &kPortableKernels) return kAvx2TopkKernels;
#endif
  return kPortableTopkKernels;
}

int64_t Selector::scratch_bytes(int64_t capacity) {
  return kArrays * array_length(capacity) * int64_t{sizeof(int32_t)};
}

Selector::Selector(const TopkKernels& kernels, int64_t capacity, std::byte* scratch) : kernels_(kernels) {
  const auto array = [&](int64_t index) {
    return reinterpret_cast<int32_t*>(scratch) + index * array_length(capacity);
  };
  arrays_ = {array(0), array(1), array(2), array(3), array(4), array(kArrays - 1)};
}

const std::byte* Selector::gather(const std::byte* values, DType type, int64_t stride) {
  auto* const out = reinterpret_cast<std::byte*>(arrays_.unsorted);
  (type == DType::kFloat32 ? gather_elements<4> : gather_elements<2>)(out, values, count_, stride);
  return out;
}

}  // namespace symfuse::detail
