#pragma once

// The micro-kernel for coded weights, written once for every decoder, dot and instruction set. For each block, or half
// of one, in the order of the depth:
//
//     sum += (a . codes) * scale + (the sum of a) * offset
//
// The sums stay in registers if there is room beside the partial sums, and otherwise in the cache. Their bits do not
// depend on that, or on the tile.

#include <type_traits>
#include <utility>

#include "kernels/cpu/dots.h"

namespace symfuse::detail {
namespace {

/// In the place of a decoder: the codes are in the form that the dot multiplies.
template <class Isa, class Dot>
struct Expanded {
  static constexpr GroupSizes kGroups = GroupSizes::kEither;
  static constexpr bool kIsTranslated = false;
  using Planes = char;
  static constexpr int kBlockBytes = kBlockSteps * Dot::kParts * Isa::kPanelVectors * sizeof(typename Isa::U32);
};

template <class Isa, class Dot, class Decoder>
void expand(std::byte* __restrict expanded, const std::byte* __restrict codes, int64_t blocks) {
  for (; blocks > 0; --blocks, codes += Decoder::kBlockBytes) {
    typename Decoder::Planes planes;
    SYMFUSE_UNROLL for (int step = 0; step < kBlockSteps; ++step) {
      const std::byte* const block = Decoder::template translate<!Dot::kIsInteger>(planes, codes, step);
      SYMFUSE_UNROLL for (int part = 0; part < Dot::kParts; ++part) {
        SYMFUSE_UNROLL for (int v = 0; v < Isa::kPanelVectors; ++v, expanded += sizeof(typename Isa::U32)) {
          store(expanded, Dot::template weights<Decoder>(block, step, part, v));
        }
      }
    }
  }
}

template <class Isa, class Dot, class Decoder, int kRows, int kPanels>
class BlockProduct {
 public:
  static void run(const CodedArgs& args) {
    if constexpr (Decoder::kGroups != GroupSizes::kBlocks) {
      if (args.halves) return run_groups_of<kBlockSteps / 2>(args);
    }
    if constexpr (Decoder::kGroups != GroupSizes::kHalfBlocks) run_groups_of<kBlockSteps>(args);
  }

 private:
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  static constexpr int kVectors = Isa::kPanelVectors;
  static constexpr int kColumns = kVectors * Isa::kLanes;
  static constexpr bool kIsExpanded = std::is_same_v<Decoder, Expanded<Isa, Dot>>;
  static constexpr bool kHoldsSums = kRows * kPanels * kVectors <= Dot::kMostHeldSums;
  using Partials = typename Dot::Partial[kRows][kPanels * kVectors];
  using Planes = typename Decoder::Planes[kPanels];
  using HeldSums = F32[kRows][kPanels * kVectors];

  /// Calls `visit(place, held)` for each vector of sums, if they are held.
  template <class Visit>
  SYMFUSE_INLINE static void for_each_held(HeldSums& held, const CodedArgs& args, Visit visit) {
    SYMFUSE_UNROLL for (int row = 0; kHoldsSums && row < kRows; ++row) {
      SYMFUSE_UNROLL for (int v = 0; v < kPanels * kVectors; ++v)
          visit(args.sums + row * args.sums_stride + v * sizeof(F32), held[row][v]);
    }
  }

  template <int kSteps>
  [[gnu::noinline]] static void run_groups_of(const CodedArgs& given) {
    CodedArgs args = given;
    HeldSums held;
    for_each_held(held, args, [](const std::byte* place, F32& sum) { sum = load<F32>(place); });
    for (; args.blocks > 0; --args.blocks) {
      if constexpr (kIsExpanded) {
        for (int64_t line = 0; line < args.prefetch_lines; ++line) prefetch(args.prefetch + int64_t{64} * line);
        for (int half = 0; half < kBlockSteps / kSteps; ++half) run_group<kSteps>(held, args, half);
      } else {
        SYMFUSE_UNROLL for (int half = 0; half < kBlockSteps / kSteps; ++half) run_group<kSteps>(held, args, half);
      }
      args.a += kRows * sizeof(PackedBlock<Dot>);
      args.b += Decoder::kBlockBytes;
      args.prefetch += args.prefetch_step;
    }
    for_each_held(held, args, [](std::byte* place, const F32& sum) { store(place, sum); });
  }

  template <int kSteps>
  SYMFUSE_INLINE static void run_group(HeldSums& held, CodedArgs& args, int half) {
    Partials partials;
    Planes planes;
    SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
      const U32 first = Dot::kIsInteger ? splat<U32>(block_of(args, row).correction[half]) : U32{};
      SYMFUSE_UNROLL for (auto& partial : partials[row]) partial = bits_as<typename Dot::Partial>(first);
    }
    if constexpr (kIsExpanded && Dot::kParts == 4) {
      _Pragma("GCC unroll 1") for (int step = 0; step < kSteps; ++step)
          multiply(partials, planes, args, half * kSteps + step);
    } else {
      SYMFUSE_UNROLL for (int step = 0; step < kSteps; ++step) multiply(partials, planes, args, half * kSteps + step);
    }
    if (args.offsets != nullptr) {
      add_to_sums<true>(held, partials, args, half);
      args.offsets += kColumns;
    } else {
      add_to_sums<false>(held, partials, args, half);
    }
    args.scales += kColumns;
  }

  SYMFUSE_INLINE static const PackedBlock<Dot>& block_of(const CodedArgs& args, int row) {
    return reinterpret_cast<const PackedBlock<Dot>*>(args.a)[row];
  }

  SYMFUSE_INLINE static void prefetch(std::uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }

  SYMFUSE_INLINE static U32 weights(const std::byte* block, int step, int part, int vector) {
    if constexpr (kIsExpanded) {
      return load_line<Isa>(block, step * Dot::kParts + part, vector);
    } else {
      return Dot::template weights<Decoder>(block, step, part, vector);
    }
  }

  SYMFUSE_INLINE static void multiply(Partials& partials, Planes& planes, const CodedArgs& args, int step) {
    const std::byte* blocks[kPanels];
    SYMFUSE_UNROLL for (int panel = 0; panel < kPanels; ++panel) blocks[panel] = args.b + panel * args.panel_stride;
    if constexpr (!kIsExpanded) {
      // A block's codes, and a line for its share of the factors.
      constexpr int kLines = (Decoder::kBlockBytes + kColumns * 4 + 63) / 64;
      SYMFUSE_UNROLL for (int line = step * kLines / kBlockSteps; line < (step + 1) * kLines / kBlockSteps; ++line) {
        SYMFUSE_UNROLL for (int panel = 0; panel < kPanels; ++panel)
            prefetch(args.prefetch + int64_t{64} * line + panel * args.panel_stride);
      }
      SYMFUSE_UNROLL for (int panel = 0; panel < kPanels; ++panel) blocks[panel] =
          Decoder::template translate<!Dot::kIsInteger>(planes[panel], blocks[panel], step);
    }
    // Vectors share each word of A. But decoding a vector yields all its parts, which must not wait in registers.
    constexpr int kAtOnce = kIsExpanded || Dot::kParts < 4 ? kVectors : 1;
    SYMFUSE_UNROLL for (int first = 0; first < kPanels * kVectors; first += kAtOnce) {
      // Loading a line or a word again is cheaper than the spill to keep it. Translated ones are better kept.
      if (!Decoder::kIsTranslated && (first == 0 || (kAtOnce == 1 && kRows > 1))) asm volatile("" ::: "memory");
      const std::byte* const block = blocks[first / kVectors];
      SYMFUSE_UNROLL for (int part = 0; part < Dot::kParts; ++part) {
        U32 codes[kAtOnce];
        SYMFUSE_UNROLL for (int v = 0; v < kAtOnce; ++v) codes[v] = weights(block, step, part, first % kVectors + v);
        if constexpr (kHoldsSums && kRows > 1) {
          SYMFUSE_UNROLL for (U32& vector : codes) Dot::keep_in_register(vector);
        }
        SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
          const U32 a = splat<U32>(block_of(args, row).words[Dot::word(step, part)]);
          SYMFUSE_UNROLL for (int v = 0; v < kAtOnce; ++v) Dot::accumulate(partials[row][first + v], a, codes[v]);
        }
      }
    }
  }

  template <bool kWithOffsets>
  SYMFUSE_INLINE static void add_to_sums(HeldSums& held, Partials& partials, const CodedArgs& args, int half) {
    std::byte* sums = args.sums;
    SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row, sums += args.sums_stride) {
      // Or GCC works out every sum's address before the loop, and spills them.
      if constexpr (!kHoldsSums) asm volatile("" : "+r"(sums));
      const F32 row_scale = Dot::kIsInteger ? splat<F32>(block_of(args, row).scale) : F32{};
      const F32 row_sum = splat<F32>(block_of(args, row).sum[half]);
      SYMFUSE_UNROLL for (int v = 0; v < kPanels * kVectors; ++v) {
        const int factor = v / kVectors * kStageFactors * kColumns + v % kVectors * Isa::kLanes;
        F32 scale = load<F32>(args.scales + factor);
        if constexpr (Dot::kIsInteger) scale *= row_scale;
        F32 sum = kHoldsSums ? held[row][v] : load<F32>(sums + v * sizeof(F32));
        sum = Isa::multiply_add(Dot::finish(partials[row][v]), scale, sum);
        if constexpr (kWithOffsets) sum = Isa::multiply_add(row_sum, load<F32>(args.offsets + factor), sum);
        if constexpr (kHoldsSums) held[row][v] = sum;
        if constexpr (!kHoldsSums) store(sums + v * sizeof(F32), sum);
      }
    }
  }
};

template <class Isa, class Dot, class Decoder, int kRows = CodedKernel::kMaxRows>
constexpr CodedKernel coded_kernel() {
  using Cached = Expanded<Isa, Dot>;
  // Translating takes longer than multiplying, so a second row gains little from the registers, or memory from streams.
  constexpr int kDirectRows = Decoder::kIsTranslated ? 1 : Dot::kDirectRows;
  if constexpr (kRows == 0) {
    return {block_packer<Isa, Dot, Decoder>(), sizeof(PackedBlock<Dot>), kDirectRows, {}, {},
            expand<Isa, Dot, Decoder>,         Cached::kBlockBytes,      Dot::kRows,  {}};
  } else {
    CodedKernel kernel = coded_kernel<Isa, Dot, Decoder, kRows - 1>();
    if constexpr (kRows <= Dot::kRows) kernel.tile[kRows - 1] = {BlockProduct<Isa, Dot, Cached, kRows, 1>::run, 1};
    if constexpr (kRows <= kDirectRows) {
      constexpr int kWanted = Decoder::kIsTranslated ? 1 : Dot::kChains / (kRows * Isa::kPanelVectors);
      constexpr int kMost = kColumnStep / (Isa::kPanelVectors * Isa::kLanes);
      constexpr int kPanels = kWanted < 1 ? 1 : kWanted < kMost ? kWanted : kMost;
      kernel.direct[kRows - 1] = {BlockProduct<Isa, Dot, Decoder, kRows, kPanels>::run, kPanels};
      if constexpr (Decoder::kAreFloats) {
        using Normal = typename Decoder::Normal;
        kernel.direct_if_normal[kRows - 1] = {BlockProduct<Isa, Dot, Normal, kRows, kPanels>::run, kPanels};
      }
    }
    return kernel;
  }
}

/// The kernel on the first of the dots that takes the decoder's codes, or none.
template <class Isa, class Decoder, class Dot, class... OtherDots>
constexpr CodedKernel first_coded_kernel() {
  if constexpr (Dot::takes(Decoder::kMiddle)) {
    return coded_kernel<Isa, Dot, Decoder>();
  } else if constexpr (sizeof...(OtherDots) > 0) {
    return first_coded_kernel<Isa, Decoder, OtherDots...>();
  } else {
    return {};
  }
}

template <class Isa, class... Dots>
constexpr CodedKernels coded_kernels() {
  return []<int... kKind>(std::integer_sequence<int, kKind...>) {
    return CodedKernels{{first_coded_kernel<Isa, Decoder<Isa, static_cast<Codes>(kKind)>, Dots...>()...}};
  }
  (std::make_integer_sequence<int, kKindsOfCodes>());
}

}  // namespace
}  // namespace symfuse::detail
