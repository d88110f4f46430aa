// Stands before GCC's header of this name while ggml is built. GCC 12 tells the optimizer that ldtilecfg reads 8
// bytes, so the stores to the other 56 are dropped, and ggml's first tile instruction is an illegal one.

#pragma once

#include_next <amxtileintrin.h>

#define _tile_loadconfig(shapes) __asm__ volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory")
