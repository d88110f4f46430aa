#pragma once

// Which nodes the PEs can share by tokens. An axis counts as the tokens' if its length is a multiple of their number,
// and the operation treats its indices apart. Where that is a coincidence, the result is still right.

#include <ggml.h>

#include <array>
#include <cstdint>
#include <optional>

namespace symfuse::llama {

inline constexpr int kNoAxis = -1;

struct TokenAxes {
  int result;
  std::array<int, GGML_MAX_SRC> sources;  ///< `kNoAxis` for one that every share reads whole.
  bool starts_with_window = false;        ///< Whether the first source is an `Operand::is_window`.
};

std::optional<TokenAxes> token_axes_of(const ggml_tensor& node, std::int64_t tokens);

/// The outermost axis that is longer than 1, if it may be the tokens', and is not that of the rows' elements.
int outer_axis(const ggml_tensor& tensor, std::int64_t tokens);

/// Whether each token's part of a view, along `axis`, lies in that token's part of the memory under it.
bool keeps_tokens_apart(const ggml_tensor& view, int axis, std::int64_t tokens);

}  // namespace symfuse::llama
