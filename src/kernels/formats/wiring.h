#pragma once

#include <span>
#include <vector>

#include "kernels/formats/move.h"

namespace symfuse::detail {

/// Says how each bit of some 32-bit words follows from the bits of others: as a copy, or as their exclusive or, and
/// perhaps flipped. That is all that lies between a GGUF block, a `Stage` and a packed panel. So each layout is
/// described once, and the shortest way from one to another, in either direction, is worked out from there.
///
/// Bits count from the lowest of the first word.
class Wiring {
 public:
  /// Adds `bits` of the input, from `from` on, to those of the output from `to` on.
  void link(int to, int from, int bits = 1);
  /// Adds a constant, which lies within one word.
  void flip(int to, std::uint32_t bits = 1);

  /// Feeds this one's output to `next`.
  Wiring then(const Wiring& next) const;
  /// Restores each bit of the input of which the output has a copy.
  Wiring reversed() const;

  /// The words that no link has reached are zero. The result points into this object.
  WiredWord word(int index) const;
  void apply(std::span<std::uint32_t> out, std::span<const std::uint32_t> in) const;

 private:
  struct Word {
    std::uint32_t constant = 0;
    std::vector<Move> moves;
  };

  Word& at(int index);
  void add(int to, int from, int rotation, std::uint32_t mask);

  std::vector<Word> words_;
};

}  // namespace symfuse::detail
