#include "kernels/cpu/attention/kv_rows.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/errors.h"
#include "kernels/cpu/isa.h"
#include "kernels/formats/quantizers.h"

namespace symfuse {
namespace {

struct KvTypeInfo {
  std::string_view name;
  std::int64_t bytes_of_32;
};

constexpr std::array<KvTypeInfo, 5> kKvTypes = {{{"f32", 128}, {"f16", 64}, {"bf16", 64}, {"q8_0", 34}, {"q4_0", 18}}};

const KvTypeInfo& info_of(KvType type) {
  const auto index = static_cast<std::size_t>(type);
  detail::require(index < kKvTypes.size(), "{} is not a KvType", index);
  return kKvTypes[index];
}

}  // namespace

std::string_view name_of(KvType type) { return info_of(type).name; }

KvType kv_type_named(std::string_view name) {
  const auto* const found = std::ranges::find(kKvTypes, name, &KvTypeInfo::name);
  detail::require(found != kKvTypes.end(), "the cache's type is '{}', expected f32, f16, bf16, q8_0 or q4_0", name);
  return static_cast<KvType>(found - kKvTypes.begin());
}

std::int64_t bytes_of(KvType type, std::int64_t size) { return size * info_of(type).bytes_of_32 / 32; }

}  // namespace symfuse

namespace symfuse::detail {

void KvFormat::narrow(const KernelTable& table, std::byte* row, const float* values) const {
  if (!is_quantized(type)) return kernels_for(table, static_cast<DType>(type)).narrow(row, values, size);
  const bool has_bytes = type == KvType::kQ8_0;
  const int64_t block_bytes = bytes_of(type, 32);
  for (int64_t first = 0; first < size; first += 32, row += block_bytes) {
    std::array<std::uint8_t, 32> codes;
    const Float16 scale = (has_bytes ? quantize_q8_0 : quantize_q4_0)(codes.data(), values + first);
    for (int i = 0; has_bytes && i < 32; ++i) codes[i] ^= 128;
    for (int i = 0; !has_bytes && i < 16; ++i) codes[i] |= codes[i + 16] << 4;
    std::memcpy(row, &scale.bits, sizeof scale);
    std::memcpy(row + sizeof scale, codes.data(), block_bytes - sizeof scale);
  }
}

void HeadFormat::measure(const KernelTable& table, float* key_lengths, float* value_peaks,
                         const std::byte* const* key_rows, const std::byte* const* value_rows, int64_t count) const {
  keys.kernels(table).length(key_lengths, key_rows, count, keys.size);
  values.kernels(table).peak(value_peaks, value_rows, count, values.size);
  for (int64_t i = 0; i < count; ++i) {
    float key_peak = 0;  // The length of a finite key may overflow too.
    if (std::isinf(key_lengths[i])) keys.kernels(table).peak(&key_peak, &key_rows[i], 1, keys.size);
    if (std::isnan(key_peak + value_peaks[i])) key_lengths[i] = std::numeric_limits<float>::quiet_NaN();
  }
}

Context::Context(Indices rows, const int32_t* positions, int64_t queries)
    : rows_(rows), positions_(positions), queries_(queries) {
  if (positions == nullptr || rows.size() == 0) return;
  first_ = positions[rows[0]];
  has_gaps_ = positions[rows[size() - 1]] - first_ >= size();
}

int64_t Context::entries_before(int64_t position) const {
  int64_t most = std::clamp<int64_t>(position - first_, 0, size());
  for (int64_t least = has_gaps_ ? 0 : most; least < most;) {
    const int64_t middle = (least + most) / 2;
    if (this->position(middle) < position) {
      least = middle + 1;
    } else {
      most = middle;
    }
  }
  return most;
}

}  // namespace symfuse::detail
