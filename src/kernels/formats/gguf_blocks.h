#pragma once

// A GGUF type is described by a function that links each bit of a block to its place in a `Stage`.

#include "kernels/formats/readers.h"
#include "kernels/formats/stage_bits.h"

namespace symfuse::detail {

using stage_bits::kOffsets;
using stage_bits::kScales;

/// One of the blocks of a stage. Bytes, inputs and groups count from its own first.
struct Block {
  Wiring& wiring;
  Range bytes;
  Range inputs;
  int first_group;

  int code(int input) const { return stage_bits::code(static_cast<int>(inputs.first) + input); }
  int scale(int group) const { return kScales[first_group + group]; }
  int offset(int group) const { return kOffsets[first_group + group]; }

  /// `bits` of the stage from `place` on are those of the block from bit `shift` of `byte` on, which may be past 7.
  void link(int place, int byte, int shift, int bits) const {
    wiring.link(place, 8 * (static_cast<int>(bytes.first) + byte) + shift, bits);
  }
  void link_half(int place, int byte) const { link(place, byte, 0, 16); }

  /// `bits` of every code, at `position`. Each run of `run` bytes has those of as many runs of codes as fit.
  void link_runs(int bits, int position, int byte, int run = 32) const {
    for (int i = 0; i < inputs.count; ++i)
      link(code(i) + position, byte + i / run * bits / 8 * run + i % run, i / run * bits % 8, bits);
  }

  /// The same, where they follow each other from the lowest bits up.
  void link_in_order(int bits, int position, int byte) const { link_runs(bits, position, byte, 1); }

  /// And scales that do.
  void link_scales(int bits, int groups, int byte) const {
    for (int group = 0; group < groups; ++group) link(scale(group), byte, group * bits, bits);
  }
};

using LinkBlock = void (*)(const Block& block);

/// `Format::check`.
template <Coding kCoding>
Layout check_gguf(Stack& stack) {
  stack.refuse_all_but({});
  stack.check_blocks();
  return kCoding;
}

/// `Format::wiring`.
template <LinkBlock kLink, int kInputs, int kBytes, int kGroup>
Wiring wire_blocks() {
  Wiring wiring;
  for (int64_t i = 0; i < kStageInputs / kInputs; ++i)
    kLink({wiring, {i * kBytes, kBytes}, {i * kInputs, kInputs}, static_cast<int>(i) * kInputs / kGroup});
  return wiring;
}

/// With blocks of `kInputs` in `kBytes`.
template <LinkBlock kLink, int kInputs, int kBytes, Coding kCoding>
constexpr Format gguf_format(std::string_view name) {
  return {.info = {name, kInputs, kBytes},
          .check = check_gguf<kCoding>,
          .wiring = wire_blocks<kLink, kInputs, kBytes, kCoding.group>};
}

}  // namespace symfuse::detail
