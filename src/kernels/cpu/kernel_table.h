#pragma once

// What each instruction set provides. The files that fill these tables are compiled with their own -m flags, so this
// header holds only plain data: an inline function here could be linked from a copy that the CPU cannot run.

#include <cstddef>
#include <cstdint>

#include "symfuse/collectives.h"

namespace symfuse::detail {

using std::int64_t;

/// A packed matrix's depth is padded with zeros to a multiple of this.
inline constexpr int64_t kDepthStep = 8;

/// A packed row of A takes at most `kPackedBytesPerDepth * depth + kPackedRowSlack` bytes.
inline constexpr int64_t kPackedBytesPerDepth = 4;
inline constexpr int64_t kPackedRowSlack = 192;

/// One call of a micro-kernel: sums = start + a * b, for a few rows and one or more panels. Strides are in bytes.
struct TileArgs {
  const std::byte* a;
  int64_t a_stride;
  const std::byte* b;
  int64_t panel_stride;
  int64_t depth;
  const std::byte* start;
  int64_t start_stride;
  std::byte* sums;
  int64_t sums_stride;
  std::uintptr_t prefetch;  ///< Where to prefetch from: it advances by `prefetch_step` for each cache line of b.
  int64_t prefetch_step;
};

struct TileKernel {
  void (*run)(const TileArgs&);
  int panels;
};

/// Converts `count` elements of a row of A to the micro-kernel's form, padded to `kDepthStep`.
using PackRow = void (*)(std::byte* packed, const std::byte* row, int64_t count);

/// The micro-kernels for one type of weights. B is cut into panels of `KernelTable::panel_columns` columns. A panel is
/// stored [depth / group][column][group], so that a 32-bit lane of a vector belongs to one column.
struct GemmKernel {
  static constexpr int kMaxRows = 6;

  int group;
  int rows;      ///< Of the largest tile.
  int a_offset;  ///< int8: what `pack_row` adds to each element. Sums start at minus this times the column's sum.
  PackRow pack_row;
  TileKernel tile[kMaxRows];  ///< By rows - 1; one panel.
  TileKernel wide[kMaxRows];  ///< The same over as many panels as the registers hold.
};

/// out = arrays[0] op arrays[1] op ..., from the left. `out` may be one of them.
using Reduce = void (*)(std::byte* out, const std::byte* const* arrays, int64_t terms, int64_t count);

struct Reductions {
  Reduce by_op[4];
};

struct ReduceKernels {
  Reductions by_type[12];
};

/// Operations on one row of fp32, fp16 or bf16.
struct FloatKernels {
  GemmKernel gemm;
  void (*widen)(float* out, const std::byte* in, int64_t count);
  Reduce sum_floats;  ///< Adds fp32 arrays, and rounds once to this type.
  void (*narrow)(std::byte* out, const float* in, int64_t count);
  /// out = in / scale, rounded to nearest even. Returns the scale: max |in| / 127, or 1 if that is 0.
  /// `out` may be `in`.
  float (*quantize)(std::int8_t* out, const std::byte* in, int64_t count);
  /// out = the sum of weights[i] * rows[i], in that order, in fp32.
  void (*weighted_sum)(std::byte* out, const std::byte* const* rows, const float* weights, int64_t terms,
                       int64_t count);
};

/// Turns a row of int32 sums, whole panels of it, into floats in place: sum * column scale * row scale.
using Dequantize = void (*)(std::byte* sums, const float* column_scales, float row_scale, int64_t count);

struct KernelTable {
  const char* isa;
  int panel_columns;
  FloatKernels floats[3];  ///< By `DType`.
  GemmKernel int8_gemm;
  Dequantize dequantize;
  Dequantize dequantize_round11;  ///< Rounds to 11 significant bits between the two scales.
  /// Each panel of `row` holds gates and then as many ups. Leaves silu(gate) * up in the first `count / 2` floats.
  void (*swiglu)(float* row, int64_t count);
  ReduceKernels reduce;
};

extern const KernelTable kPortableKernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
extern const KernelTable kNeonKernels;

}  // namespace symfuse::detail
