#pragma once

// The micro-kernel for coded weights, written once for every decoder, dot and instruction set. For each block, or half
// of one, in the order of the depth:
//
//     sum += (a . codes) * scale + (the sum of a) * offset
//
// The partial sums take all the registers, so the sums stay in the cache. Their bits do not depend on the tile.

#include <type_traits>

#include "kernels/cpu/dots.h"

namespace symfuse::detail {
namespace {

/// In the place of a decoder: the codes are in the form that the dot multiplies.
template <class Isa, class Dot>
struct Expanded {
  static constexpr int kBlockBytes = kBlockSteps * Dot::kParts * Isa::kPanelVectors * sizeof(typename Isa::U32);
};

template <class Isa, class Dot, class Decoder>
void expand(std::byte* __restrict expanded, const std::byte* __restrict codes, int64_t blocks) {
  for (; blocks > 0; --blocks, codes += Decoder::kBlockBytes) {
    SYMFUSE_UNROLL for (int step = 0; step < kBlockSteps; ++step) {
      SYMFUSE_UNROLL for (int part = 0; part < Dot::kParts; ++part) {
        SYMFUSE_UNROLL for (int v = 0; v < Isa::kPanelVectors; ++v, expanded += sizeof(typename Isa::U32)) {
          store(expanded, Dot::template weights<Decoder>(codes, step, part, v));
        }
      }
    }
  }
}

template <class Isa, class Dot, class Decoder, int kRows, int kPanels>
class BlockProduct {
 public:
  static void run(const CodedArgs& given) {
    CodedArgs args = given;
    for (; args.blocks > 0; --args.blocks) {
      prefetch(args);
      Partials partials;
      start(partials, args, 0);
      multiply(partials, args, 0);
      if (args.halves) {
        finish(partials, args, 0);
        start(partials, args, 1);
      }
      multiply(partials, args, 1);
      finish(partials, args, args.halves ? 1 : 0);
      args.a += kRows * sizeof(PackedBlock<Dot>);
      args.b += Decoder::kBlockBytes;
    }
  }

 private:
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  static constexpr int kVectors = Isa::kPanelVectors;
  static constexpr int kColumns = kVectors * Isa::kLanes;
  using Partials = typename Dot::Partial[kRows][kPanels * kVectors];

  SYMFUSE_INLINE static const PackedBlock<Dot>& block_of(const CodedArgs& args, int row) {
    return reinterpret_cast<const PackedBlock<Dot>*>(args.a)[row];
  }

  SYMFUSE_INLINE static void prefetch(CodedArgs& args) {
    for (int64_t line = 0; line < args.prefetch_lines; ++line) {
      SYMFUSE_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        __builtin_prefetch(reinterpret_cast<const void*>(args.prefetch + 64 * line + panel * args.panel_stride), 0, 2);
      }
    }
    args.prefetch += args.prefetch_step;
  }

  SYMFUSE_INLINE static void start(Partials& partials, const CodedArgs& args, int half) {
    SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
      const U32 first = Dot::kIsInteger ? splat<U32>(block_of(args, row).correction[half]) : U32{};
      SYMFUSE_UNROLL for (auto& partial : partials[row]) partial = bits_as<typename Dot::Partial>(first);
    }
  }

  SYMFUSE_INLINE static U32 weights(const std::byte* block, int step, int part, int vector) {
    if constexpr (std::is_same_v<Decoder, Expanded<Isa, Dot>>) {
      return load_line<Isa>(block, step * Dot::kParts + part, vector);
    } else {
      return Dot::template weights<Decoder>(block, step, part, vector);
    }
  }

  SYMFUSE_INLINE static void multiply(Partials& partials, const CodedArgs& args, int half) {
    SYMFUSE_UNROLL for (int step = half * kBlockSteps / 2; step < (half + 1) * kBlockSteps / 2; ++step) {
      asm volatile("" ::: "memory");  // Loading a line again for its next step is cheaper than the spill to keep it.
      SYMFUSE_UNROLL for (int part = 0; part < Dot::kParts; ++part) {
        SYMFUSE_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
          U32 codes[kVectors];
          SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) codes[v] =
              weights(args.b + panel * args.panel_stride, step, part, v);
          SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
            const U32 a = splat<U32>(block_of(args, row).words[Dot::word(step, part)]);
            SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v)
                Dot::accumulate(partials[row][panel * kVectors + v], a, codes[v]);
          }
        }
      }
    }
  }

  SYMFUSE_INLINE static void finish(Partials& partials, CodedArgs& args, int half) {
    if (args.offsets != nullptr) {
      add_to_sums<true>(partials, args, half);
      args.offsets += kColumns;
    } else {
      add_to_sums<false>(partials, args, half);
    }
    args.scales += kColumns;
  }

  template <bool kWithOffsets>
  SYMFUSE_INLINE static void add_to_sums(Partials& partials, const CodedArgs& args, int half) {
    SYMFUSE_UNROLL for (int row = 0; row < kRows; ++row) {
      const F32 row_scale = Dot::kIsInteger ? splat<F32>(block_of(args, row).scale) : F32{};
      const F32 row_sum = splat<F32>(block_of(args, row).sum[half]);
      SYMFUSE_UNROLL for (int v = 0; v < kPanels * kVectors; ++v) {
        const int factor = v / kVectors * kStageFactors * kColumns + v % kVectors * Isa::kLanes;
        std::byte* const place = args.sums + row * args.sums_stride + v * sizeof(F32);
        F32 scale = load<F32>(args.scales + factor);
        if constexpr (Dot::kIsInteger) scale *= row_scale;
        F32 sum = Isa::multiply_add(Dot::finish(partials[row][v]), scale, load<F32>(place));
        if constexpr (kWithOffsets) sum = Isa::multiply_add(row_sum, load<F32>(args.offsets + factor), sum);
        store(place, sum);
      }
    }
  }
};

template <class Isa, class Dot, class Decoder, int kRows = Dot::kRows>
constexpr CodedKernel coded_kernel() {
  using Cached = Expanded<Isa, Dot>;
  if constexpr (kRows == 0) {
    return {pack_blocks<Isa, Dot, Decoder>, sizeof(PackedBlock<Dot>), Dot::kDirectRows, {},
            expand<Isa, Dot, Decoder>,      Cached::kBlockBytes,      Dot::kRows,       {}};
  } else {
    CodedKernel kernel = coded_kernel<Isa, Dot, Decoder, kRows - 1>();
    kernel.tile[kRows - 1] = {BlockProduct<Isa, Dot, Cached, kRows, 1>::run, 1};
    if constexpr (kRows <= Dot::kDirectRows) {
      constexpr int kSums = kRows * Isa::kPanelVectors;
      constexpr int kPanels = kSums < Dot::kChains ? Dot::kChains / kSums : 1;
      kernel.direct[kRows - 1] = {BlockProduct<Isa, Dot, Decoder, kRows, kPanels>::run, kPanels};
    }
    return kernel;
  }
}

/// Each kind of codes gets `Dot` if that takes it, and otherwise `OtherDot`.
template <class Isa, class Dot, class OtherDot = Dot, int kKinds = kKindsOfCodes>
constexpr CodedKernels coded_kernels() {
  if constexpr (kKinds == 0) {
    return {};
  } else {
    constexpr auto kCodes = static_cast<Codes>(kKinds - 1);
    using Codec = Decoder<Isa, kCodes>;
    CodedKernels kernels = coded_kernels<Isa, Dot, OtherDot, kKinds - 1>();
    if constexpr (!Dot::kIsInteger) {
      kernels.by_codes[kKinds - 1] = coded_kernel<Isa, Dot, Codec>();
    } else if constexpr (kCodes != Codes::kE4m3) {
      using Chosen = std::conditional_t<Codec::kMiddle <= Dot::kMostMiddle, Dot, OtherDot>;
      kernels.by_codes[kKinds - 1] = coded_kernel<Isa, Chosen, Codec>();
    }
    return kernels;
  }
}

}  // namespace
}  // namespace symfuse::detail
