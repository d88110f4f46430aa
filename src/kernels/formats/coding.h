#pragma once

// Nearly every quantized format is small codes, with a scale and perhaps an offset for each group of inputs. A format
// describes itself in these terms, and kernels are written for them. Kernels include this header, so it holds only
// data.

#include <cstdint>

namespace symfuse::detail {

/// What a code means. Plain integers count from their middle: code c of n bits is c - 2^(n - 1).
enum class Codes : std::uint8_t { k2Bit, k3Bit, k4Bit, k5Bit, k6Bit, k8Bit, kE2m1, kIq4, kE4m3 };
inline constexpr int kKindsOfCodes = 9;
inline constexpr int kBitsOfCodes[kKindsOfCodes] = {2, 3, 4, 5, 6, 8, 4, 4, 8};

inline constexpr std::int8_t kDoubledE2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
inline constexpr std::int8_t kIq4Values[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                               1,    13,   25,  38,  53,  69,  89,  113};

/// How scales or offsets are stored. They keep the size that the checkpoint gave them, since memory bounds decoding.
enum class Factor : std::uint8_t {
  kNone,
  kFp32,
  kFp16,
  kBf16,
  kE8m0,
  kE4m3,
  kScaledBytes,    ///< int8, times an fp16 that the stage shares.
  kScaledNibbles,  ///< 0 to 15, likewise.
  kZeroPoints,     ///< For offsets: the code, in a byte, that stands for zero.
};
inline constexpr int kKindsOfFactors = 9;

/// Without offsets, a weight is its code's value times its group's scale. With them it is code * scale + offset, where
/// the code counts from zero.
struct Coding {
  Codes codes;
  int group;  ///< The inputs that share their factors: a power of two from 16 to 256. With codes of 2, 3 or 6 bits, 16.
  Factor scales;
  Factor offsets = Factor::kNone;

  bool operator==(const Coding&) const = default;
};

/// Kernels take the inputs in blocks, and factors are stored for a stage of eight blocks.
inline constexpr int kBlockInputs = 32;
inline constexpr int kStageInputs = 256;
inline constexpr int kSmallestGroup = 16;

/// One output's weights for one stage, on their way from any format to the packer.
struct Stage {
  struct Factors {
    std::uint16_t shared;
    std::uint32_t bits[kStageInputs / kSmallestGroup];
  };

  std::uint8_t codes[kStageInputs];
  Factors scales;
  Factors offsets;
};

}  // namespace symfuse::detail
