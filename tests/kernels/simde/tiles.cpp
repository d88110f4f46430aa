#include "tiles.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace emulated {
namespace {

struct Tile {
  int rows = 0;
  int words = 0;  ///< In a row.
  std::uint32_t data[16][16] = {};
};

thread_local std::array<Tile, 8> tiles;

void fault_unless(bool condition, const char* problem) {
  if (condition) return;
  std::fprintf(stderr, "AMX would fault: %s\n", problem);
  std::abort();
}

Tile& configured(int index) {
  fault_unless(tiles.at(index).rows > 0, "the tile is not configured");
  return tiles[index];
}

/// Calls `add(sum, row of a, b, column)` for each sum.
template <class Add>
void multiply(int sums_index, int a_index, int b_index, Add add) {
  Tile& sums = configured(sums_index);
  const Tile& a = configured(a_index);
  const Tile& b = configured(b_index);
  fault_unless(sums_index != a_index && sums_index != b_index && a_index != b_index, "a tile is named twice");
  fault_unless(sums.rows == a.rows && sums.words == b.words && a.words == b.rows, "the shapes do not fit");
  for (int row = 0; row < sums.rows; ++row) {
    for (int column = 0; column < sums.words; ++column) add(sums.data[row][column], a.data[row], b, column);
  }
}

float flushed(float value) { return std::abs(value) < 0x1p-126F ? std::copysign(0.F, value) : value; }

}  // namespace

void configure_tiles(const void* shapes) {
  const auto* const bytes = static_cast<const std::uint8_t*>(shapes);
  const auto all_zero = [&](int first, int end) { return std::count(bytes + first, bytes + end, 0) == end - first; };
  fault_unless(bytes[0] == 1 && all_zero(1, 16) && all_zero(32, 48) && all_zero(56, 64), "a reserved byte is wrong");
  for (int i = 0; i < 8; ++i) {
    const int row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8;
    const int rows = bytes[48 + i];
    fault_unless(rows <= 16 && row_bytes <= 64 && row_bytes % 4 == 0 && (rows == 0) == (row_bytes == 0), "a bad shape");
    tiles[i] = {rows, row_bytes / 4};
  }
}

void release_tiles() { tiles = {}; }

void load_tile(int tile, const void* from, std::int64_t stride) {
  Tile& to = configured(tile);
  for (int row = 0; row < to.rows; ++row)
    std::memcpy(to.data[row], static_cast<const char*>(from) + row * stride, sizeof(std::uint32_t) * to.words);
}

void store_tile(int tile, void* to, std::int64_t stride) {
  const Tile& from = configured(tile);
  for (int row = 0; row < from.rows; ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, from.data[row], sizeof(std::uint32_t) * from.words);
}

void multiply_int8_tiles(int sums, int a, int b) {
  multiply(sums, a, b, [](std::uint32_t& sum, const std::uint32_t* row, const Tile& weights, int column) {
    for (int k = 0; k < weights.rows; ++k) {
      for (int bit = 0; bit < 32; bit += 8)
        sum += static_cast<std::uint8_t>(row[k] >> bit) * static_cast<std::int8_t>(weights.data[k][column] >> bit);
    }
  });
}

/// The even and the odd elements are summed apart, and then join the sum.
void multiply_bf16_tiles(int sums, int a, int b) {
  multiply(sums, a, b, [](std::uint32_t& sum, const std::uint32_t* row, const Tile& weights, int column) {
    float even = 0;
    float odd = 0;
    for (int k = 0; k < weights.rows; ++k) {
      even = add_bf16_product(even, row[k], weights.data[k][column]);
      odd = add_bf16_product(odd, row[k] >> 16, weights.data[k][column] >> 16);
    }
    sum = std::bit_cast<std::uint32_t>(flushed(flushed(std::bit_cast<float>(sum)) + flushed(even + odd)));
  });
}

float add_bf16_product(float sum, std::uint32_t a, std::uint32_t b) {
  // The product is exact in fp32, but for overflow and underflow.
  return flushed(flushed(sum) + flushed(std::bit_cast<float>(a << 16)) * flushed(std::bit_cast<float>(b << 16)));
}

}  // namespace emulated
