#pragma once

// Packs and unpacks a stage of any coding. The rows are transposed, so that each column has a lane. From there on all
// columns move their bits in the same way, which a `Wiring` has reduced to a few rotations and masks for each word.

#include "kernels/cpu/shuffles.h"

namespace symfuse::detail {
namespace {

template <class Isa>
class StageMover {
 public:
  static void pack(const StageArgs& given) {
    const StageArgs args = given;
    Line words[4 * kMostQuads];
    std::uintptr_t later_rows = args.later_rows;
    const std::uintptr_t end = later_rows + std::uintptr_t{kVectors} * kLanes * args.row_bytes;
    for_each_quad(
        args, [&](int quad, int v, const std::byte* rows) __attribute__((always_inline)) {
          fetch(later_rows, kLanes * kQuadBytes / 128);
          U32 four[4];
          SYMFUSE_UNROLL for (int i = 0; i < 4; ++i) four[i] =
              load_quads<kLanes>([=](int each) { return rows + (4 * each + i) * args.row_stride; });
          transpose(four);
          SYMFUSE_UNROLL for (int i = 0; i < 4; ++i) words[4 * quad + i][v] = four[i];
        });
    for (int i = 0; i < args.piece_count; ++i) {
      if (later_rows < end) fetch(later_rows, kVectors * kLanes / 32);
      Line line;
      rewire(line, words, args.wiring[i]);
      store_piece(args.stage + args.pieces[i].offset, args.pieces[i], line);
    }
  }

  static void unpack(const StageArgs& given) {
    const StageArgs args = given;
    Line pieces[4 * kMostQuads];
    for (int i = 0; i < args.piece_count; ++i)
      load_piece(pieces[i], args.stage + args.pieces[i].offset, args.pieces[i]);
    // A short stage lacks some, and what its rows get from them is not used.
    if (args.is_short) std::memset(pieces + args.piece_count, 0, sizeof pieces - args.piece_count * sizeof(Line));
    Line words[4];
    std::uintptr_t later_stage = args.later_stage;
    for_each_quad(
        args, [&](int quad, int v, std::byte* rows) __attribute__((always_inline)) {
          fetch(later_stage, kLanes * kQuadBytes / 64);
          if (v == 0) {
            SYMFUSE_UNROLL for (int i = 0; i < 4; ++i) rewire(words[i], pieces, args.wiring[4 * quad + i]);
          }
          U32 four[4] = {words[0][v], words[1][v], words[2][v], words[3][v]};
          transpose(four);
          SYMFUSE_UNROLL for (int i = 0; i < 4; ++i)
              store_quads(rows + i * args.row_stride, 4 * args.row_stride, four[i]);
        });
  }

 private:
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kVectors = Isa::kPanelVectors;
  using U32 = typename Isa::U32;
  using U64 = Vector<std::uint64_t, kLanes / 2>;
  using Line = U32[kVectors];

  SYMFUSE_INLINE static void fetch(std::uintptr_t& address, int lines) {
    for (; lines > 0; --lines, address += 64) __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }

  /// Calls `visit(quad, vector, its place in the vector's first row)`.
  template <class Visit>
  SYMFUSE_INLINE static void for_each_quad(const StageArgs& args, Visit visit) {
    for (int quad = 0; quad * kQuadBytes < args.row_bytes; ++quad) {
      std::byte* rows = args.rows + min(quad * kQuadBytes, args.row_bytes - kQuadBytes);
      for (int v = 0; v < kVectors; ++v, rows += kLanes * args.row_stride) visit(quad, v, rows);
    }
  }

  SYMFUSE_INLINE static void rewire(Line& out, const Line* in, const WiredWord& word) {
    Line sums;
    SYMFUSE_UNROLL for (U32& sum : sums) sum = splat<U32>(word.constant);
    for (const Move* move = word.begin; move != word.end; ++move) {
      SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] ^=
          Isa::rotate(in[move->from][v], move->rotation) & move->mask;
    }
    SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) out[v] = sums[v];
  }

  SYMFUSE_INLINE static void store_piece(std::byte* place, const Piece piece, const Line& line) {
    const auto store_all = [&](auto convert) __attribute__((always_inline)) {
      SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v) store(place + v * sizeof convert(U32{}), convert(line[v]));
    };
    switch (piece.kind) {
      case Piece::Kind::kLine:
        return store_all([](U32 words) { return words; });
      case Piece::Kind::kSplitLine:
        return store_all([](U32 words) { return split_halves(words); });
      case Piece::Kind::kHalves:
        return store_all([](U32 words) { return Isa::truncate(words); });
      case Piece::Kind::kBytes:
        return store_all([](U32 words) { return Isa::to_int8(bits_as<typename Isa::I32>(words << 24) >> 24); });
      case Piece::Kind::kIndices:
        SYMFUSE_UNROLL for (int v = 0; v < kVectors; ++v)
            store_indices(place + int64_t{v} * kLanes / 4 * piece.stride, piece, line[v]);
    }
  }

  SYMFUSE_INLINE static void load_piece(Line& line, const std::byte* place, const Piece piece) {
    SYMFUSE_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      switch (piece.kind) {
        case Piece::Kind::kLine:
          line[v] = load<U32>(place + 4 * v * kLanes);
          break;
        case Piece::Kind::kSplitLine:
          line[v] = join_halves(load<U32>(place + 4 * v * kLanes));
          break;
        case Piece::Kind::kHalves:
          line[v] = Isa::extend(load<typename Isa::U16>(place + 2 * v * kLanes));
          break;
        case Piece::Kind::kBytes:
          line[v] = bits_as<U32>(Isa::from_int8(load<typename Isa::I8>(place + v * kLanes)));
          break;
        case Piece::Kind::kIndices:
          line[v] = load_indices(place + v * kLanes / 4 * piece.stride, piece);
      }
    }
  }

  // Four columns' two indices of n bits take n bytes, which move as their first eight and their last eight. Those have
  // all of the first index and all of the second.

  SYMFUSE_INLINE static void store_indices(std::byte* place, const Piece piece, U32 pairs) {
    const int bits = piece.index_bits;
    const U32 ones = split_halves(pairs);
    const auto twos = bits_as<U64>((ones & 0xffff) | ones >> 16 << bits);
    const U64 fours = (twos & 0xffffffff) | twos >> 32 << 2 * bits;
    const U64 first = interleave<std::uint64_t>(fours, fours, 0);
    const U64 second = interleave<std::uint64_t>(fours, fours, 1);
    const U64 heads = first | second << 4 * bits;
    const U64 tails = first >> 8 * (bits - 8) | second << (64 - 4 * bits);
    SYMFUSE_UNROLL for (int quad = 0; quad < kLanes / 4; ++quad, place += piece.stride) {
      store(place, heads[2 * quad]);
      store(place + bits - 8, tails[2 * quad]);
    }
  }

  /// Bits that no index has are left as they come.
  SYMFUSE_INLINE static U32 load_indices(const std::byte* place, const Piece piece) {
    const int bits = piece.index_bits;
    U64 fours;
    SYMFUSE_UNROLL for (int quad = 0; quad < kLanes / 4; ++quad, place += piece.stride) {
      fours[2 * quad] = load<std::uint64_t>(place);
      fours[2 * quad + 1] = load<std::uint64_t>(place + bits - 8) >> (64 - 4 * bits);
    }
    const auto twos = bits_as<U32>((fours & 0xffffffff) | fours >> 2 * bits << 32);
    return join_halves((twos & 0xffff) | twos >> bits << 16);
  }
};

}  // namespace
}  // namespace symfuse::detail
