#pragma once

#include <ggml-backend.h>

#include <memory>

#include "backend/packed_tensor.h"

namespace symfuse::llama {

class CacheLayer;
class Cells;

/// A tensor in one of our buffers that outlasts a graph: a weight, a cache or a state.
class Resident {
 public:
  explicit Resident(const ggml_tensor& tensor);

  /// That of a tensor, or of what it is a view of. Null for any other.
  static Resident* of(const ggml_tensor* tensor);

  const ggml_tensor& tensor() const { return tensor_; }
  Span span() const { return span_; }

  /// After PE 0 alone has changed some of its bytes, or has set all to zero.
  void note_change(Span part);
  void note_zeros();
  /// Brings the workers' mirrors up to date.
  void mirror(Leader& leader);

  /// For recurrent states: from now on, each PE keeps only its own heads up to date.
  void split(Leader& leader, const StateRows& rows);
  bool is_split() const { return split_.has_value(); }
  /// Brings the rows of split states that `part` touches to PE 0, or all for good.
  void collect(Leader& leader, Span part) const;
  void unsplit(Leader& leader);

  /// For a matrix that keeps its bytes, since it may also be read in other ways. This gives it a packed copy, or brings
  /// that up to date.
  const PackedTensor& pack_copy(Leader& leader, Role role);

  /// For a packed matrix that a graph also reads in another way, as by looking up its rows. From now on it has both.
  /// The bytes are for PE 0, or for all PEs to mirror.
  void restore_bytes(Leader& leader, Holder reader);

  /// Frees what the PEs hold of it, but for the mirrors.
  void drop(Leader& leader);

  /// A matrix that was packed as it loaded. Its address leads nowhere, unless its bytes have been restored.
  std::optional<PackedTensor> packed;
  /// Of the KV cache that it belongs to, or null.
  Cells* cells = nullptr;
  /// For keys and values that our attention has met.
  std::shared_ptr<CacheLayer> layer;

 private:
  const ggml_tensor& tensor_;
  const Span span_;
  Span unsent_;
  bool has_unsent_zeros_ = false;
  bool is_mirrored_ = false;
  bool is_restored_ = false;
  std::optional<StateRows> split_;
  std::optional<PackedTensor> copy_;
  bool is_copy_current_ = false;
};

/// Who gets a dense matrix that is not worth slicing. Workers need it only if they run the nodes around it.
Holder holder_of_whole(const Leader& leader, const ggml_tensor& matrix);

/// Null for a view, and for any tensor that was not packed as it loaded.
const PackedTensor* packed(const ggml_tensor* tensor);

/// How our kernels take the first source of a node, if that is a product which they can run.
std::optional<Role> role_in_product(const ggml_tensor& node);

}  // namespace symfuse::llama
