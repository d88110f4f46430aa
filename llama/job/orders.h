#pragma once

// llama.cpp is one process, so it is PE 0 and leads. Before each collective step it sends one of these orders to the
// workers, which know nothing of the model.

#include <optional>
#include <type_traits>

#include <symfuse/kv_types.h>
#include <symfuse/moe.h>

#include "job/plan.h"

namespace symfuse::llama {

using Name = std::array<char, 64>;

/// Checks that a buffer will fit the memory of every host. The sizes are bytes.
struct Reserve {
  int64_t sliced;
  int64_t largest = 0;  ///< Of the sliced tensors. A worker that is sent its slice of one has that twice, for a while.
  int64_t whole = 0;    ///< What a PE may hold all of.
  int64_t on_leader = 0;  ///< What PE 0 needs beside that.
  bool is_for_weights = true;
  bool is_in_file = false;  ///< PE 0's neighbours read their slices there.
};

enum class Layout {
  kDense,
  kExperts,  ///< Each PE has some rows of every matrix.
  kHeads,    ///< Each PE has some of the matrices.
};

/// A byte of a file on PE 0's host.
struct FilePlace {
  std::uint64_t device;
  std::uint64_t inode;
  int64_t offset;
};

/// Makes a weight, or replaces it. If its rows lie in a file, the path is attached.
struct Pack {
  Id id;
  Layout layout;
  Holder holder;  ///< Only a dense matrix can be whole.
  int64_t matrices;
  int64_t outputs;
  int64_t row_bytes;
  int64_t matrix_stride;
  std::optional<FilePlace> file;
  int turn;  ///< For experts, as in `Placement::rotated`. The stacks of a layer have the same.
  std::array<char, 16> format;
  Name name;
};

/// Brings some rows of one of a weight's matrices to PE 0, in ggml's layout.
struct Unpack {
  Id id;
  int64_t matrix;
  RowRange rows;
  int64_t row_bytes;
};

/// Makes a layer of stacks. It then goes by the id of `down`. Attached are the experts' factors for the gate, up and
/// down, each list perhaps empty.
struct Fuse {
  struct Projection {
    Id id;
    bool biased;
    bool scaled;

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

/// Runs such a layer outside any plan, on tokens that PE 0 alone has.
struct RunLayer {
  struct Tokens {
    float* rows;  ///< The results take their place.
    const std::int32_t* ids;
    const float* weights;
    int64_t count;
  };

  Id layer;
  int64_t hidden;
  int64_t slots;
};

/// Ends a weight, a cache or a plan.
struct Drop {
  Id id;
};

/// Has every PE lock its memory.
struct Lock {};

/// Asks how many bytes of weights each PE holds.
struct Tally {};

/// Makes an empty KV cache for one layer, or empties it.
struct MakeCache {
  Id id;
  int64_t rows;
  int64_t heads;
  int64_t key_size;
  int64_t value_size;
  KvType key_type;
  KvType value_type;
  bool latent;
  Name name;

  bool operator==(const MakeCache&) const = default;
};

/// Attached are the rows' numbers, their positions, and their keys and values in ggml's layout.
struct PutRows {
  Id cache;
};

/// Brings the attached rows of a cache to PE 0.
struct GetRows {
  Id cache;
  bool drops;
};

/// Gives the workers a mirror of a tensor that outlasts a graph, and sends the part that has `changed`.
struct Mirror {
  Span tensor;
  Span changed;
  bool clears;  ///< Whether it is all zeros before that.
};

/// Brings the workers' heads of one row of states to PE 0.
struct CollectState {
  StateRows row;
};

/// Ends the mirrors of a buffer's tensors.
struct Unmirror {
  Span buffer;
};

/// Attached are the plan if it is new, with the ids of those that it replaces; its inputs; and the cache accesses.
struct Replay {
  Id plan;
  bool is_new;
  int64_t tokens;  ///< Those of a new plan.
  int accesses;
};

using Order = std::variant<Reserve, Pack, Unpack, Fuse, RunLayer, Drop, Lock, Tally, MakeCache, PutRows, GetRows,
                           Mirror, CollectState, Unmirror, Replay>;
static_assert(std::is_trivially_copyable_v<Order>);

}  // namespace symfuse::llama
