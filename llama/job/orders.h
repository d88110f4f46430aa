#pragma once

// llama.cpp is one process, so it is PE 0 and leads. Before each collective step it sends one of these orders to the
// workers, which know nothing of ggml or of the model.

#include <array>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <variant>

#include <symfuse/moe.h>

namespace symfuse::llama {

using std::int64_t;

/// Names a dense matrix, or a stack of experts' matrices.
using WeightId = std::int32_t;

enum class Layout {
  kDense,
  kExperts,
  kLeaderOnly,  ///< A dense matrix that is too small to repay its messages. No order concerns it.
};

/// Checks that weights will fit the memory of every host. The sizes are bytes.
struct Reserve {
  int64_t sliced;
  int64_t largest = 0;    ///< Of the sliced tensors. A worker has its slice of one twice, while it packs that.
  int64_t on_leader = 0;  ///< What PE 0 needs beside its slices.
};

struct Pack {
  WeightId id;
  Layout layout;
  int64_t experts;
  int64_t outputs;
  int64_t row_bytes;
  std::array<char, 16> format;
  std::array<char, 64> name;
};

struct Drop {
  WeightId id;
};

/// Asks how many bytes each PE holds.
struct Tally {};

/// Dense matrices that take the same rows.
struct Multiply {
  static constexpr int kMost = 4;

  std::array<WeightId, kMost> ids;
  int count;
};

/// Each slot of each token meets the matrix of its expert. A token has one row, or one for each slot.
struct MultiplyRouted {
  WeightId id;
  int64_t tokens;
  int64_t slots;
  int64_t rows_per_token;

  /// Slots and rows are counted through all tokens.
  int64_t row_of(int64_t slot) const { return slot / slots * rows_per_token + slot % slots % rows_per_token; }
};

/// Makes a layer of stacks. It then goes by the id of `down`.
struct Fuse {
  struct Projection {
    WeightId id;
    bool biased;

    bool operator==(const Projection&) const = default;
  };

  std::optional<Projection> gate;
  Projection up;
  Projection down;
  Activation activation;
  std::optional<float> limit;
  std::optional<float> alpha;

  bool operator==(const Fuse&) const = default;
};

struct Forward {
  WeightId id;
};

using Order = std::variant<Reserve, Pack, Drop, Tally, Multiply, MultiplyRouted, Fuse, Forward>;
static_assert(std::is_trivially_copyable_v<Order>);

}  // namespace symfuse::llama
