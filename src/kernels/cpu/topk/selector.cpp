#include "kernels/cpu/topk/selector.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/arithmetic.h"
#include "kernels/cpu/isa.h"

namespace symfuse::detail {
namespace {

constexpr int64_t kArrays = 6;

/// Of each stream. More would push the sort out of the L1 cache.
constexpr int64_t kMostFetchedBytes = 8 * kKiB;

int64_t array_length(int64_t capacity) {
  return std::bit_ceil<std::uint32_t>(std::max<int64_t>(capacity, SelectArrays::kMinCapacity)) + kKeyBlock;
}

template <int64_t kBytes>
void gather_elements(std::byte* out, const std::byte* in, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(out + i * kBytes, in + i * stride * kBytes, kBytes);
}

}  // namespace

const TopkKernels& topk_kernels([[maybe_unused]] const KernelTable& table, [[maybe_unused]] int64_t count) {
#if defined(__x86_64__)
  // A shorter row would leave 512 bits partly empty. The keys of a longer one outgrow the L1 cache, and Zen 4 streams
  // them faster with 256.
  const bool suits_avx512 = count > 32 && count <= 4096;
  if (&table == &kAvx2Kernels || &table == &avx_vnni_kernels()) return kAvx2TopkKernels;
  if (&table != &kPortableKernels) return suits_avx512 ? kAvx512TopkKernels : kAvx2TopkKernels;
#endif
  return kPortableTopkKernels;
}

int64_t Selector::scratch_bytes(int64_t capacity) {
  return kArrays * array_length(capacity) * int64_t{sizeof(int32_t)};
}

Selector::Selector(const KernelTable& table, int64_t capacity, std::byte* scratch) : table_(table) {
  const auto array = [&](int64_t index) {
    return reinterpret_cast<int32_t*>(scratch) + index * array_length(capacity);
  };
  arrays_ = {array(0), array(1), array(2), array(3), array(4), array(kArrays - 1), {}};
}

void Selector::fetch_while_sorting(Bytes next_row, Bytes values, Bytes indices) {
  const auto stream = [](Bytes bytes) {
    return Lookahead::Stream{bytes.data(), std::min<int64_t>(std::ssize(bytes), kMostFetchedBytes) / Lookahead::kSteps};
  };
  arrays_.ahead = {{stream(next_row), stream(values), stream(indices)}, Lookahead::kSteps};
}

const std::byte* Selector::gather(const std::byte* values, DType type, int64_t stride) {
  auto* const out = reinterpret_cast<std::byte*>(arrays_.unsorted);
  (type == DType::kFloat32 ? gather_elements<4> : gather_elements<2>)(out, values, count_, stride);
  return out;
}

}  // namespace symfuse::detail
