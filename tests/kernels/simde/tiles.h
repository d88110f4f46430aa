#pragma once

// The tile instructions of AMX, after their description in Intel's manual. Where the CPU would fault, these abort.

#include <cstdint>

namespace emulated {

void configure_tiles(const void* shapes);
void release_tiles();
void load_tile(int tile, const void* from, std::int64_t stride);
void store_tile(int tile, void* to, std::int64_t stride);
/// A is unsigned and B is signed.
void multiply_int8_tiles(int sums, int a, int b);
void multiply_bf16_tiles(int sums, int a, int b);

/// sum + a * b, rounded once, for bf16 in the low bits of `a` and `b`. Subnormals count as zero, and none results.
float add_bf16_product(float sum, std::uint32_t a, std::uint32_t b);

}  // namespace emulated
