#pragma once

// A *plan* is one of llama.cpp's graphs, as steps that every PE carries out in the same order. PE 0 compiles it once,
// and all PEs replay it for each batch.

#include <array>
#include <cstdint>
#include <variant>
#include <vector>

#include <symfuse/tensor.h>

namespace symfuse::llama {

using std::int64_t;

/// Names a packed weight, a cache or a plan.
using Id = std::int32_t;

/// A place in PE 0's memory. A worker has a mirror of each that it needs.
using Address = std::uintptr_t;

struct Span {
  Address first = 0;
  int64_t bytes = 0;

  Address end() const { return first + bytes; }
  bool contains(Address address) const { return first <= address && address < end(); }
  auto operator<=>(const Span&) const = default;
};

/// A tensor as ggml describes it: the first axis is the innermost, and strides are bytes. Without data there is none.
struct Array {
  Address data = 0;
  std::array<int64_t, 4> sizes{};
  std::array<int64_t, 4> strides{};
  DType type = DType::kFloat32;

  int64_t rows() const { return sizes[1] * sizes[2] * sizes[3]; }
  bool operator==(const Array&) const = default;
};

/// Who has a tensor's values or a weight's rows, and so who computes with them.
enum class Holder : std::uint8_t {
  kLeader,  ///< PE 0 has all.
  kAll,     ///< Every PE has all.
  kSplit,   ///< Each PE has a part. Of a tensor, that is its `share_of` the plan's tokens.
};

inline RowRange share_of(int64_t count, int pes, int pe) {
  return {count * pe / pes, count * (pe + 1) / pes - count * pe / pes};
}

/// A source or the result of a `Node`.
struct Operand {
  static constexpr std::int32_t kAbsent = -1;

  Array array;
  std::int32_t ggml_type = kAbsent;
  std::int32_t token_axis = -1;  ///< If there is one, each PE takes its share of it.
  /// For the input of a convolution, which is a few tokens longer than the batch: a share only starts later.
  bool is_window = false;
};

/// An operation for ggml's own kernels.
struct Node {
  std::int32_t op;
  std::array<std::int32_t, 16> parameters;
  std::int32_t first_operand;  ///< The result. Its sources follow it.
  std::int32_t sources;
  /// The source that is the result of the node before, if nothing else reads that. ggml may then fuse the two.
  std::int32_t chained = -1;
};

// The steps. Their results are contiguous fp32.

struct Compute {
  std::int32_t first_node;
  std::int32_t nodes;
  bool on_leader;
  bool is_worth_threads;
};

/// Brings a tensor that PE 0 holds, or that is split, to all PEs.
struct Spread {
  Span tensor;
  Holder from;
};

/// Dense matrices that take the same rows.
struct Multiply {
  static constexpr int kMost = 8;

  std::array<Id, kMost> weights;
  std::array<Address, kMost> outs;
  int count;
  Array x;
  Holder holder;
};

/// A matrix for each head. `x` is [inputs, tokens of a slice, heads, slices]. All PEs have it, and get the result.
struct MultiplyHeads {
  Id weight;
  Array x;
  Address out;
};

/// Each slot of each token meets the matrix of its expert. All PEs have the arguments, and get the result.
struct MultiplyRouted {
  Id weight;
  Array x;    ///< [inputs, 1 or slots, tokens].
  Array ids;  ///< [slots, tokens].
  Array out;  ///< [outputs, slots, tokens].
};

/// A whole MoE block.
struct Forward {
  Id layer;
  Array x;        ///< [hidden, 1, tokens].
  Array ids;      ///< [slots or more, tokens].
  Array weights;  ///< [1, as many, tokens], or none.
  int64_t slots;
  Address out;
  bool out_overlaps_x;
  Holder holder;
};

/// Writes the batch's keys and values, which are [heads * size, tokens]. A latent cache has no `v`.
struct Store {
  Id cache;
  std::int32_t access;  ///< Which of the batch's `CacheAccess`es says where.
  Array k;
  Array v;
};

/// What both kinds of attention take. All PEs have the arguments, and get the result.
struct Queries {
  Array q;  ///< [size, tokens of a slice, heads, slices].
  Array sinks;
  Array mask;  ///< fp16 [columns, tokens of a slice, 1, slices].
  Address out;
  float scale;
  float soft_cap;  ///< Or 0.
};

/// Attention on a cache. Its queries have a mask only if the graph computes that, as an indexer does.
struct Attend {
  Id cache;
  std::int32_t access;
  Queries queries;
};

/// Attention without a cache. `k` and `v` are [size, positions, heads, slices].
struct AttendArrays {
  Queries queries;
  Array k;
  Array v;
};

/// One layer's recurrent states, with a row for each sequence. Where they are split, each PE has its `share_of` the
/// heads in every row.
struct StateRows {
  Address first;
  int64_t heads;
  int64_t head_bytes;
};

/// Moves the states of a batch into the rows from `first_row` on.
struct PickStates {
  StateRows states;
  Array sources;  ///< The rows that they are in.
  int64_t first_row;
  int64_t zeroed;  ///< A row to set to zero before that, or -1.
  Holder holder;
};

/// Takes those states through the batch's tokens. If they are split, all PEs have the arguments, and get the result.
struct Recur {
  enum class Rule : std::uint8_t { kGatedDelta, kScan };

  Rule rule;
  StateRows states;
  int64_t first_row;
  int64_t snapshots;      ///< The states after this many last tokens are kept,
  int64_t snapshot_step;  ///< each this many rows behind the next token's.
  /// The fields of `DeltaInputs` or of `ScanInputs`. Those that have tokens are [size, heads, tokens, sequences].
  std::array<Array, 5> inputs;
  Array out;
  Holder holder;
};

using Step = std::variant<Compute, Spread, Multiply, MultiplyHeads, MultiplyRouted, Forward, Store, Attend,
                          AttendArrays, PickStates, Recur>;

struct Plan {
  /// The tokens of its batch, if that is long enough to split. Otherwise 0.
  int64_t tokens = 0;
  std::vector<Step> steps;
  std::vector<Node> nodes;
  std::vector<Operand> operands;
  /// The memory that workers compute in. Nothing in it outlasts a replay.
  std::vector<Span> scratch;
  /// What PE 0 sends them with each batch.
  std::vector<Span> inputs;
};

}  // namespace symfuse::llama
