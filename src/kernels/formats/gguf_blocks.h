#pragma once

// A GGUF type is a *block layout*: `layout(block, its index in the stage, stage)` links each bit of a block to its
// place in a `Stage`. A const block is read, and any other is written. The side that is filled begins as zeros.

#include <type_traits>

#include "kernels/formats/readers.h"

namespace symfuse::detail {

template <class Byte>
inline constexpr bool kIsRead = std::is_const_v<Byte>;

/// `kBits` bits of `value` from `position` on are those of `byte` from `shift` on.
template <int kBits, class Value, class Byte>
void link(Value& value, int position, Byte& byte, int shift) {
  constexpr unsigned kMask = (1U << kBits) - 1;
  if constexpr (kIsRead<Byte>) {
    value |= (byte >> shift & kMask) << position;
  } else {
    byte |= (value >> position & kMask) << shift;
  }
}

template <class Byte>
void link_bytes(void* values, Byte* bytes, std::size_t count) {
  if constexpr (kIsRead<Byte>) {
    std::memcpy(values, bytes, count);
  } else {
    std::memcpy(bytes, values, count);
  }
}

/// The low 16 bits of `value`.
template <class Value, class Byte>
void link_half(Value& value, Byte* bytes) {
  link_bytes(&value, bytes, 2);
}

/// For a value to which the block adds `bias`. `links` links the sum.
template <class Value, class Byte, class Links>
void link_biased(Value& value, int bias, Byte* /*block*/, Links links) {
  if constexpr (!kIsRead<Byte>) value += bias;
  links();
  if constexpr (kIsRead<Byte>) value -= bias;
}

/// `link` for each of `kCount` codes and as many bytes, which are 8 or 16.
template <int kBits, int kCount, class Byte>
void link_each(std::uint8_t* codes, int position, Byte* bytes, int shift) {
  typedef std::uint64_t Words __attribute__((vector_size(kCount)));  // NOLINT(modernize-use-using): GCC needs typedef.
  constexpr std::uint64_t kMask = ((1U << kBits) - 1) * 0x0101010101010101U;
  Words of_stage;
  Words of_block;
  std::memcpy(&of_stage, codes, kCount);
  std::memcpy(&of_block, bytes, kCount);
  if constexpr (kIsRead<Byte>) {
    of_stage |= (of_block >> shift & kMask) << position;
    std::memcpy(codes, &of_stage, kCount);
  } else {
    of_block |= (of_stage >> position & kMask) << shift;
    std::memcpy(bytes, &of_block, kCount);
  }
}

/// `kBits` bits of each of `kCodes`, at `position`. Each run of `kRun` bytes has those of as many runs of codes as fit.
template <int kBits, int64_t kRun = 32, int64_t kCodes = kStageInputs, class Byte>
void link_runs(std::uint8_t* codes, int position, Byte* bytes) {
  constexpr int kRunsPerByte = 8 / kBits;
  constexpr int kAtOnce = kRun < 16 ? kRun : 16;
  _Pragma("GCC unroll 16") for (int64_t first = 0; first < kCodes; first += kAtOnce) {
    const auto run = static_cast<int>(first / kRun);
    link_each<kBits, kAtOnce>(codes + first, position, bytes + run / kRunsPerByte * kRun + first % kRun,
                              run % kRunsPerByte * kBits);
  }
}

/// 1 or 2 bits of each of `kCodes`, at `position`, which follow each other from the lowest bits up.
template <int kBits, int64_t kCodes, class Byte>
void link_in_order(std::uint8_t* codes, int position, Byte* bytes) {
  // Eight codes lie together, in two fours, in four pairs, and then each in its byte.
  constexpr std::uint64_t kMasks[] = {(1U << 8 * kBits) - 1, ((1U << 4 * kBits) - 1) * 0x0000000100000001U,
                                      ((1U << 2 * kBits) - 1) * 0x0001000100010001U,
                                      ((1U << kBits) - 1) * 0x0101010101010101U};
  constexpr int kDistances[] = {4 * (8 - kBits), 2 * (8 - kBits), 8 - kBits};
  for (int64_t first = 0; first < kCodes; first += 8, bytes += kBits) {
    std::uint64_t eight = 0;
    std::memcpy(&eight, codes + first, sizeof eight);
    std::uint64_t word = kIsRead<Byte> ? 0 : eight >> position & kMasks[3];
    for (int i = 2; !kIsRead<Byte> && i >= 0; --i) word = (word | word >> kDistances[i]) & kMasks[i];
    link_bytes(&word, bytes, kBits);
    for (int i = 0; kIsRead<Byte> && i < 3; ++i) word = (word | word << kDistances[i]) & kMasks[i + 1];
    eight |= word << position;
    if (kIsRead<Byte>) std::memcpy(codes + first, &eight, sizeof eight);
  }
}

/// Factors of `kBits` each, which follow each other from the lowest bits up.
template <int kBits, int kGroups, class Byte>
void link_factors(Stage::Factors& __restrict factors, Byte* __restrict bytes) {
  _Pragma("GCC unroll 16") for (int i = 0; i < kGroups; ++i)
      link<kBits>(factors.bits[i], 0, bytes[i * kBits / 8], i * kBits % 8);
}

/// `Format::check`.
template <Coding kCoding>
Layout check_gguf(Stack& stack) {
  stack.refuse_all_but({});
  stack.check_blocks();
  return kCoding;
}

/// `Format::read`.
template <const auto& kLayout, int64_t kInputs, int64_t kBytes>
[[gnu::flatten]] void read_gguf(const Matrix& matrix, int64_t output, Range inputs, Stage& stage) {
  const auto* block = reinterpret_cast<const std::uint8_t*>(matrix.data.at(output, inputs.first / kInputs * kBytes));
  for (int index = 0; index * kInputs < inputs.count; ++index, block += kBytes) kLayout(block, index, stage);
}

/// `Format::write`.
template <const auto& kLayout, int64_t kInputs, int64_t kBytes>
[[gnu::flatten]] void write_gguf(std::byte* row, Range inputs, Stage& stage) {
  row += inputs.first / kInputs * kBytes;
  for (int index = 0; index * kInputs < inputs.count; ++index, row += kBytes) {
    std::uint8_t block[kBytes] = {};
    kLayout(&block[0], index, stage);
    std::memcpy(row, block, kBytes);
  }
}

/// With blocks of `kInputs` in `kBytes`.
template <const auto& kLayout, int64_t kInputs, int64_t kBytes, Coding kCoding>
constexpr Format gguf_format(std::string_view name) {
  return {.info = {name, kInputs, kBytes},
          .check = check_gguf<kCoding>,
          .read = read_gguf<kLayout, kInputs, kBytes>,
          .write = write_gguf<kLayout, kInputs, kBytes>};
}

}  // namespace symfuse::detail
