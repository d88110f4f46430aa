#pragma once

// What each instruction set provides for attention. Like kernel_table.h, this holds only plain data.
//
// Both products of attention run on the dense micro-kernel, with the queries as its rows: in floats, or in *pairs* of
// 16-bit integers at twice the rate. Scores are in base 2 throughout.

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/kernel_table.h"

namespace symfuse::detail {

using std::int32_t;

/// The positions in a chunk, and so the columns of a tile. It is whole panels.
inline constexpr int64_t kChunk = 128;

/// Packing takes this many columns at a time. It is whole pairs of vectors.
inline constexpr int64_t kPackStep = 32;

/// In pairs, the error of a score is about 1e-5 of the query's length times the key's. Where that product is above this
/// bound, the error would pass that of bf16 weights, so the score is computed in floats.
inline constexpr float kLongestInPairs = 384;

/// What a row of keys and values is scaled by. Both are above zero. If the row is not all finite, the key's length is
/// NaN: exactly those queries that see the row then get NaN.
struct Measures {
  float key_length;
  float value_peak;  ///< The largest magnitude.
};

/// Writes the `measure` of each of `count` rows to `out`.
using Measure = void (*)(float* out, const std::byte* const* rows, int64_t count, int64_t size);

/// Fills the columns from `first` on, `kPackStep` of them, in a tile's panels. Both arrays have all of its columns.
using Pack = void (*)(std::byte* panels, const std::byte* const* rows, const float* measures, int64_t first,
                      int64_t size);

struct Packers {
  Pack keys;
  Pack values;
};

/// Addresses to prefetch. The last of a list has no end.
struct FetchRun {
  std::uintptr_t begin;
  std::uintptr_t end;
};

inline constexpr std::uintptr_t kNoEnd = ~std::uintptr_t{0};

/// A direct kernel issues this many prefetches, `step` bytes apart, for each 32 words of steps that it reads.
inline constexpr int kFetchedAtOnce = 2;

struct FetchCursor {
  FetchRun run;
  const FetchRun* later_runs;
  int64_t step;
};

/// A product that reads the columns [first, end) of a tile where they are. Of each it reads `count` elements,
/// from `element` on. A row of sums has `kChunk` words, and so has a row of weights.
struct DirectArgs {
  const std::byte* a;
  int64_t a_stride;
  const std::byte* const* rows;
  const float* measures;
  int64_t first;
  int64_t end;
  int64_t element;
  int64_t count;
  float* sums;
  FetchCursor* ahead;
};

/// They multiply in pairs if the type has those. They may take more queries than a band has, whose sums are not used.
struct DirectKernels {
  void (*keys)(const DirectArgs& args);
  void (*values)(const DirectArgs& args);
};

/// For rows of one `KvType`.
struct KvKernels {
  Measure length;
  Measure peak;  ///< NaN if a row is not all finite.
  Packers to_floats;
  Packers to_pairs;
  DirectKernels direct[16];  ///< For one query, for two, and so on.
  int most_direct_queries;
  void (*widen)(float* out, const std::byte* row, int64_t size);
};

/// The columns of a tile that a query sees.
struct Sight {
  const float* bias;  ///< If not null, it is added to the scores, and minus infinity hides a column.
  int32_t first;
  int32_t end;
};

struct MaskSummary {
  int32_t kept;
  int32_t first;  ///< Of the entries that are kept.
  int32_t end;
  bool is_plain;  ///< The bias is zero from `first` to `end`.
};

/// Turns up to `kChunk` entries of a mask into a bias, which it writes in whole vectors.
using ReadMask = MaskSummary (*)(float* bias, const std::byte* mask, int64_t count);

/// One head of one token.
struct Query {
  float length;
  float step;  ///< Times a key's length, what a product of their pairs counts.
  float slope;
  int32_t position;
  Sight sight;
};

/// The sum of a query's weights, in units of 2 to the power of `top`, which is an integer. It is 0 while the query has
/// seen nothing.
struct Total {
  float top;
  float sum;
};

/// values = values * keep + (part * step) * add. `keep` and `add` are 0 or powers of two, so their products are exact.
struct Blend {
  float keep;
  float add;
  float step;
};

/// Some queries and the columns [first, end) of a tile, between the two products. Rows have `kChunk` words.
struct Band {
  const Query* queries;
  int64_t rows;
  int64_t first;
  int64_t end;
  const float* key_lengths;
  const float* value_peaks;  ///< Null if the values are multiplied in floats.
  const int32_t* positions;
  float soft_cap;             ///< Or 0.
  float longest_in_pairs;     ///< Negative if the keys are multiplied in floats.
  const float* float_scores;  ///< Null if no score needs them.
  float* scores;              ///< Holds the products of pairs. The weights take their place.
  Total* totals;
  Blend* blends;  ///< Gets the steps.
};

/// Rows of `width` floats, a multiple of 16, that take in as many parts. Strides are in floats.
struct BlendArgs {
  float* values;
  int64_t values_stride;
  const float* parts;
  int64_t parts_stride;
  const Blend* blends;
  int64_t rows;
  int64_t width;
};

struct AttentionKernels {
  int depth_step;    ///< Keys and queries are padded with zeros to a multiple of this.
  GemmKernel pairs;  ///< It has no rows where pairs are no faster than floats.
  KvKernels rows[5];
  ReadMask read_mask[4];  ///< By `DType` for floats, and then for bytes.
  /// Multiplies a query, which is padded with zeros, by `factor`. Then measures it, and packs it in pairs.
  void (*pack_query)(Query& query, std::byte* pairs, float* floats, int64_t size, float factor);
  void (*weigh)(const Band& band);
  void (*blend_floats)(const BlendArgs& args);
  void (*blend_integers)(const BlendArgs& args);
  /// Divides `values` by the sum of the weights, and of the sink's.
  void (*normalize)(float* values, int64_t width, Total total, float sink);
};

}  // namespace symfuse::detail
