#include "kernels/formats/wiring.h"

#include <algorithm>
#include <bit>

namespace symfuse::detail {
namespace {

std::span<const Move> moves_of(const WiredWord& word) { return {word.begin, word.end}; }

}  // namespace

Wiring::Word& Wiring::at(int index) {
  if (index >= std::ssize(words_)) words_.resize(index + 1);
  return words_[index];
}

WiredWord Wiring::word(int index) const {
  if (index >= std::ssize(words_)) return {};
  const auto& [constant, moves] = words_[index];
  return {constant, moves.data(), moves.data() + moves.size()};
}

/// Bits that travel the same way share a move.
void Wiring::add(int to, int from, int rotation, std::uint32_t mask) {
  if (mask == 0) return;
  const Move added{mask, static_cast<std::uint16_t>(from), static_cast<std::uint16_t>(rotation & 31)};
  std::vector<Move>& moves = at(to).moves;
  for (Move& move : moves) {
    if (move.from != added.from || move.rotation != added.rotation) continue;
    move.mask ^= mask;
    return;
  }
  moves.push_back(added);
}

void Wiring::link(int to, int from, int bits) {
  while (bits > 0) {
    const int count = std::min({bits, 32 - to % 32, 32 - from % 32});
    add(to / 32, from / 32, to - from, ~0U >> (32 - count) << to % 32);
    to += count;
    from += count;
    bits -= count;
  }
}

void Wiring::flip(int to, std::uint32_t bits) { at(to / 32).constant ^= bits << to % 32; }

Wiring Wiring::then(const Wiring& next) const {
  Wiring both;
  both.words_.resize(next.words_.size());
  for (int to = 0; to < std::ssize(next.words_); ++to) {
    both.flip(32 * to, next.words_[to].constant);
    for (const Move& second : next.words_[to].moves) {
      const auto carry = [&](std::uint32_t bits) { return std::rotl(bits, second.rotation) & second.mask; };
      const WiredWord between = word(second.from);
      both.flip(32 * to, carry(between.constant));
      for (const Move& first : moves_of(between))
        both.add(to, first.from, first.rotation + second.rotation, carry(first.mask));
    }
  }
  return both;
}

Wiring Wiring::reversed() const {
  Wiring back;
  for (int index = 0; index < std::ssize(words_); ++index) {
    const auto& [constant, moves] = words_[index];
    std::uint32_t reached = 0;
    std::uint32_t mixed = 0;
    for (const Move& move : moves) {
      mixed |= reached & move.mask;
      reached |= move.mask;
    }
    for (const Move& move : moves) {
      std::uint32_t copies = std::rotr(move.mask & ~mixed, move.rotation);
      for (const Move& earlier : back.at(move.from).moves) copies &= ~earlier.mask;
      back.add(move.from, index, -move.rotation, copies);
      back.flip(32 * move.from, std::rotr(constant, move.rotation) & copies);
    }
  }
  return back;
}

void Wiring::apply(std::span<std::uint32_t> out, std::span<const std::uint32_t> in) const {
  for (int index = 0; index < std::ssize(out); ++index) {
    const WiredWord wired = word(index);
    out[index] = wired.constant;
    for (const Move& move : moves_of(wired)) out[index] ^= std::rotl(in[move.from], move.rotation) & move.mask;
  }
}

}  // namespace symfuse::detail
