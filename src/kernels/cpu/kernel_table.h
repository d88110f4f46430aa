#pragma once

// What each instruction set provides. The files that fill these tables are compiled with their own -m flags, so this
// header holds only plain data: an inline function here could be linked from a copy that the CPU cannot run.

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/coded_table.h"
#include "symfuse/collectives.h"

namespace symfuse::detail {

using std::int64_t;

/// Tasks begin at multiples of this. It is whole panels, and no coded kernel takes more columns at once.
inline constexpr int64_t kColumnStep = 64;

/// A packed row of A takes at most `kPackedBytesPerDepth * depth + kPackedRowSlack` bytes.
inline constexpr int64_t kPackedBytesPerDepth = 4;
inline constexpr int64_t kPackedRowSlack = 192;

/// One call of a micro-kernel: sums = start + a * b, for a few rows and one or more panels. Strides are in bytes.
struct TileArgs {
  const std::byte* a{};
  int64_t a_stride{};
  const std::byte* b{};
  int64_t panel_stride{};
  int64_t rows{};
  int64_t depth{};
  const std::byte* start{};
  int64_t start_stride{};
  std::byte* sums{};
  int64_t sums_stride{};
  std::uintptr_t prefetch{};  ///< Where to prefetch from: it advances by `prefetch_step` for each cache line of b.
  int64_t prefetch_step{};
};

struct TileKernel {
  void (*run)(const TileArgs&);
  int panels;
};

/// Converts `count` elements of a row of A to the micro-kernel's form, padded to its `depth_step`.
using PackRow = void (*)(std::byte* packed, const std::byte* row, int64_t count);

/// The micro-kernels for dense weights of one type, and rows of one type. B is cut into panels of
/// `KernelTable::panel_columns` columns. A panel is stored [depth / group][column][group], so that a 32-bit lane of a
/// vector belongs to one column.
struct GemmKernel {
  static constexpr int kMaxRows = 6;

  int group;
  int depth_step;  ///< The depth is padded with zeros to a multiple of this, which divides 64.
  int rows;        ///< Of the largest tile.
  int a_offset;    ///< int8: what `pack_row` adds to each element. Sums start at minus this times the column's sum.
  PackRow pack_row;
  TileKernel tile[kMaxRows];  ///< By rows - 1; one panel. If `rows` is larger, the last takes the rest.
  TileKernel wide[kMaxRows];  ///< The same over as many panels as the registers hold.
  void (*release)();          ///< If there is one, a thread calls it after the last tile of a task.
};

/// out = arrays[0] op arrays[1] op ..., from the left. `out` may be one of them.
using Reduce = void (*)(std::byte* out, const std::byte* const* arrays, int64_t terms, int64_t count);

struct Reductions {
  Reduce by_op[4];
};

struct ReduceKernels {
  Reductions by_type[12];
};

/// out = the sum of weights[i] * rows[i], in that order, in fp32.
using WeightedSum = void (*)(std::byte* out, const std::byte* const* rows, const float* weights, int64_t terms,
                             int64_t count);

/// Operations on one row of fp32, fp16 or bf16.
struct FloatKernels {
  GemmKernel gemm[3];         ///< For rows of this type, by the `DType` of the weights.
  const CodedKernels* coded;  ///< And for coded weights.
  void (*widen)(float* out, const std::byte* in, int64_t count);
  Reduce sum_floats;  ///< Adds fp32 arrays, and rounds once to this type.
  void (*narrow)(std::byte* out, const float* in, int64_t count);
  /// out = in / scale, rounded to nearest even. Returns the scale: max |in| / 127, or 1 if that is 0.
  /// `out` may be `in`.
  float (*quantize)(std::int8_t* out, const std::byte* in, int64_t count);
  /// The same for each 32 values, into `Int8Block`s. Zeros fill the last.
  void (*quantize_blocks)(std::byte* out, const std::byte* in, int64_t count);
  WeightedSum weighted_sum;
  WeightedSum weighted_sum_of_floats;  ///< Takes fp32 rows, and rounds once to this type.
};

// The next three round `count` up to whole vectors, which panels are.

/// Turns a row of int32 sums into floats in place: sum * column scale * row scale.
using Dequantize = void (*)(std::byte* sums, const float* column_scales, float row_scale, int64_t count);

/// row = row * scales * factor + bias. `scales` and `bias` may be null.
using ScaleAndShift = void (*)(float* row, const float* scales, float factor, const float* bias, int64_t count);

struct GateOptions {
  float limit;
  float alpha;
};

/// Leaves the activation of `gate` and `up` in `up`.
using Activate = void (*)(const float* gate, float* up, const GateOptions& options, int64_t count);

struct Activations {
  Activate by_kind[6];  ///< By `Activation`.
};

/// One token and head of a recurrent layer. `v` and `out` have a value for each row of the state, and the others
/// `size`.
struct StateToken {
  const float* q;
  const float* k;
  const float* v;
  const float* decays;
  float* out;
  int64_t size;
  float beta;
  float scale;
};

/// Updates the rows [first, end) of `state`, and writes their outputs.
using UpdateState = void (*)(float* state, int64_t first, int64_t end, const StateToken& token);

struct AttentionKernels;

struct KernelTable {
  const char* isa;
  int panel_columns;
  FloatKernels floats[3];  ///< By `DType`.
  GemmKernel int8_gemm;
  const CodedKernels* coded_int8;  ///< For rows in int8 blocks.
  FactorKernels factors;
  MoveStage pack_stage;
  MoveStage unpack_stage;
  Dequantize dequantize;
  Dequantize dequantize_round11;  ///< Rounds to 11 significant bits between the two scales.
  ScaleAndShift scale_and_shift;
  Activations activations;
  ReduceKernels reduce;
  UpdateState delta_rule;
  UpdateState scan;
  const AttentionKernels* attention;
};

extern const KernelTable kPortableKernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
extern const KernelTable kNeonKernels;

extern const AttentionKernels kPortableAttention;
extern const AttentionKernels kAvx2Attention;
extern const AttentionKernels kAvxVnniAttention;
extern const AttentionKernels kAvx512Attention;
extern const AttentionKernels kNeonAttention;

// What AVX-VNNI puts in the place of AVX2's kernels.
extern const GemmKernel kAvxVnniInt8Gemm;
extern const CodedKernels kAvxVnniCoded;

// What AVX512-BF16 and AMX put in the place of AVX-512's kernels.
extern const GemmKernel kAvx512Bf16Gemm;
extern const CodedKernels kAvx512Bf16Coded;
extern const GemmKernel kAmxBf16Gemm;
extern const GemmKernel kAmxInt8Gemm;

}  // namespace symfuse::detail
