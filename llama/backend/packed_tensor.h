#pragma once

#include "backend/model_files.h"
#include "backend/selection.h"
#include "job/leader.h"

namespace symfuse::llama {

/// A tensor's matrices, packed for our kernels.
struct PackedTensor {
  Role role;
  Holder holder;
  std::array<Id, 2> ids{};  ///< Of the gate and of up, if it has both.
  int count = 0;            ///< 0 until it has been packed.

  /// From the tensor's bytes in ggml's layout, which may lie in a `file`. Another call replaces the values.
  void pack(Leader& leader, const ggml_tensor& tensor, const std::byte* data, const std::optional<InFile>& file = {});

  /// Gives those bytes back, from `offset` on. They have the same values, which some types can spell in two ways.
  void unpack(Leader& leader, const ggml_tensor& tensor, std::span<std::byte> data, int64_t offset) const;
};

}  // namespace symfuse::llama
