// AVX2 with FMA, F16C and BMI2.

#include "kernels/cpu/avx2.h"

#include "kernels/cpu/make_table.h"

namespace symfuse::detail {
namespace {

/// Exact int8 products at nearly the speed of the saturating ones.
///
/// vpmaddubsw multiplies unsigned bytes by signed ones and adds pairs in 16 bits. With vpmaddwd and vpaddd that makes 3
/// instructions for 32 products, where widening to 16 bits takes 4. It saturates, but never while the two unsigned
/// bytes add up to at most 256. So a row of A is split in two:
///
///     a + kOffset = bulk + residual
///
/// The bulk is a + kOffset, cut back where it is negative or a pair exceeds 256. The dense loop multiplies that. The
/// residual is what was cut, and goes through a short list. Activations are scaled so that their largest is 127, which
/// leaves about 6% of the steps in the list if they are normal, fewer if they have outliers, and 78% if uniform.
struct Avx2Int8 : Int8Product<Avx2, 4, 76> {
  static constexpr bool kHasResiduals = true;
  static constexpr int kStepBytes = 64;

  /// In a packed row, the bulk is followed by a 32-bit count and that many of these.
  struct Residual {
    std::uint32_t step_offset;
    std::uint32_t magnitudes;  // Four bytes.
    std::uint32_t signs;       // 1 or -1 for each pair, in 16 bits: no pair is cut at both ends.
  };

  SYMFUSE_INLINE static int64_t list_offset(int64_t depth) { return (depth + 31) & -32; }

  /// Assembly, because GCC keeps a second copy of every sum that passes through these intrinsics, and spills.
  SYMFUSE_INLINE static void accumulate(Sum& sum, Sum a, Sum b, Sum signs = splat<Sum>(0x00010001U)) {
    Sum products;
    asm("vpmaddubsw %[b], %[a], %[products]\n\t"
        "vpmaddwd %[signs], %[products], %[products]\n\t"
        "vpaddd %[products], %[sum], %[sum]"
        : [sum] "+x"(sum), [products] "=&x"(products)
        : [a] "x"(a), [b] "x"(b), [signs] "xm"(signs));
  }

  template <int kSums>
  SYMFUSE_INLINE static void add_residuals(Sum (&sums)[kSums], const TileArgs& args, int row) {
    const std::byte* list = args.a + row * args.a_stride + list_offset(args.depth);
    const std::byte* const end = list + 4 + load<std::uint32_t>(list) * sizeof(Residual);
    for (const std::byte* entry = list + 4; entry != end; entry += sizeof(Residual)) {
      const std::byte* step = args.b + load<std::uint32_t>(entry + offsetof(Residual, step_offset));
      const Sum magnitudes = splat<Sum>(load<std::uint32_t>(entry + offsetof(Residual, magnitudes)));
      const Sum signs = splat<Sum>(load<std::uint32_t>(entry + offsetof(Residual, signs)));
      SYMFUSE_UNROLL for (int v = 0; v < kSums; ++v) {
        accumulate(sums[v], magnitudes, weights(step + v / 2 * args.panel_stride, 0, v % 2), signs);
      }
    }
  }

  /// Splits 32 elements. Returns a bit for each of their 8 steps that has a residual.
  SYMFUSE_INLINE static std::uint64_t split(__m256i a, std::byte* bulk, std::uint32_t* magnitudes,
                                            std::uint32_t* signs) {
    const __m256i zero = _mm256_setzero_si256();
    const __m256i biased = _mm256_xor_si256(a, _mm256_set1_epi8(-128));
    const __m256i floor = _mm256_set1_epi8(128 - kOffset);
    const __m256i below = _mm256_subs_epu8(floor, biased);
    const __m256i shifted = _mm256_subs_epu8(biased, floor);
    // A pair's excess is less than either of its bytes, so it all comes off the first.
    const __m256i above = _mm256_subs_epu16(_mm256_maddubs_epi16(shifted, _mm256_set1_epi8(1)), _mm256_set1_epi16(256));
    const __m256i cut = _mm256_or_si256(below, above);
    store(bulk, _mm256_sub_epi8(shifted, above));
    store(magnitudes, cut);
    store(signs, _mm256_or_si256(_mm256_cmpeq_epi16(above, zero), _mm256_set1_epi16(1)));
    return _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_cmpeq_epi32(cut, zero))) ^ 0xff;
  }

  static void pack_row(std::byte* packed, const std::byte* row, int64_t count) {
    constexpr int64_t kBatch = 256;  // 64 steps, a word of bits: one mispredicted loop exit for all of them.
    std::byte* const list = packed + list_offset(count);
    std::uint32_t entries = 0;
    for (int64_t first = 0; first < count; first += kBatch) {
      std::uint32_t magnitudes[kBatch / 4];
      std::uint32_t signs[kBatch / 4];
      std::uint64_t steps = 0;
      for_each_vector<32>(min(kBatch, count - first), [&](int64_t i, int64_t lanes) {
        const auto a = load_first<Sum>(row + first + i, lanes);
        steps |= split(bits_as<__m256i>(a), packed + first + i, magnitudes + i / 4, signs + i / 4) << (i / 4);
      });
      for (; steps != 0; steps &= steps - 1) {
        const int step = __builtin_ctzll(steps);
        const auto offset = static_cast<std::uint32_t>((first / 4 + step) * kStepBytes);
        store(list + 4 + entries++ * sizeof(Residual), Residual{offset, magnitudes[step], signs[step]});
      }
    }
    store(list, entries);
  }
};

/// Codes of up to 6 bits cannot saturate vpmaddubsw, and a whole group's sum fits 16 bits: a half of a lane gets 16
/// products of at most 16 * 127, or with 6 bits, 8 of 32 * 127. The additions wrap on the way there, as the codes are
/// unsigned, but they start from the correction, so the end is exact. That makes 2 instructions for 32 products.
struct Avx2ShortDot : IntegerDot<Avx2, 6> {
  static constexpr bool takes(int middle) { return 0 < middle && middle <= 32; }

  SYMFUSE_INLINE static std::uint32_t correction(int middle, int front, int back) {
    const auto in_16_bits = [&](int sum) { return static_cast<std::uint32_t>(-middle * sum) & 0xffffU; };
    return in_16_bits(front) | in_16_bits(back) << 16;
  }

  SYMFUSE_INLINE static void accumulate(U32& partial, U32 a, U32 codes) {
    U32 products;
    asm("vpmaddubsw %[a], %[codes], %[products]\n\t"
        "vpaddw %[products], %[partial], %[partial]"
        : [partial] "+x"(partial), [products] "=&x"(products)
        : [a] "x"(a), [codes] "x"(codes));
  }

  SYMFUSE_INLINE static F32 finish(U32 partial) {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(bits_as<__m256i>(partial), _mm256_set1_epi16(1)));
  }
};

/// Codes of 7 bits still cannot saturate it, but need their sums in 32 bits.
struct Avx2MediumDot : IntegerDot<Avx2, 6> {
  static constexpr bool takes(int middle) { return 0 < middle && middle <= 64; }

  SYMFUSE_INLINE static void accumulate(U32& partial, U32 a, U32 codes) { Avx2Int8::accumulate(partial, codes, a); }
};

/// Codes of 8 bits are widened to 16, the even ones of a step and then the odd ones. Moving signs to A, to use
/// vpmaddubsw, takes as many instructions, and registers that the sums need.
struct Avx2LongDot : IntegerDot<Avx2, 6> {
  static constexpr int kParts = 2;

  template <class Decoder>
  SYMFUSE_INLINE static U32 weights(const std::byte* block, int step, int part, int vector) {
    const U32 codes = Decoder::bytes(block, step, vector);
    return part == 0 ? codes & 0x00ff00ffU : bits_as<U32>(_mm256_srli_epi16(bits_as<__m256i>(codes), 8));
  }

  SYMFUSE_INLINE static int word(int step, int part) { return part * kBlockSteps + step; }

  SYMFUSE_INLINE static void store_words(std::uint32_t* words, const std::int8_t* values) {
    const auto pairs = bits_as<__m256i>(load<U32>(values));
    store(words, _mm256_srai_epi16(_mm256_slli_epi16(pairs, 8), 8));
    store(words + kBlockSteps, _mm256_srai_epi16(pairs, 8));
  }

  SYMFUSE_INLINE static void accumulate(U32& partial, U32 a, U32 codes) {
    U32 products;
    asm("vpmaddwd %[a], %[codes], %[products]\n\t"
        "vpaddd %[products], %[partial], %[partial]"
        : [partial] "+x"(partial), [products] "=&x"(products)
        : [a] "x"(a), [codes] "x"(codes));
  }
};

}  // namespace

constinit const KernelTable kAvx2Kernels =
    kernel_table<Avx2, Avx2Int8, Avx2ShortDot, Avx2MediumDot, Avx2LongDot>("avx2", kAvx2Attention);

}  // namespace symfuse::detail
