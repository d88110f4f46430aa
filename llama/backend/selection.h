#pragma once

// Which of a model's tensors symfuse packs, and the line that says so.

#include <ggml.h>

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "backend/buffer.h"

namespace symfuse::llama {

/// How a tensor is packed.
enum class Role {
  kDense,
  kHeads,  ///< A matrix for each head of attention.
  kExperts,
  kGateAndUp,  ///< Experts with both in one tensor. Each becomes a stack, so that a PE has the same columns of both.
};

/// symfuse's name for a type, if it has the type.
std::optional<std::string_view> format_of(ggml_type type);

/// llama.cpp offers each weight to the back end, with an operation that it has in mind for it.
class Offers {
 public:
  /// Returns whether that face of symfuse takes it.
  bool consider(const ggml_tensor& weight, ggml_op use, Face face);

  /// Whether a model is loading.
  bool are_open();

  /// How a tensor is packed as it loads. None for one that keeps its bytes, as any does that was not offered.
  std::optional<Role> role_of(const ggml_tensor& tensor);

  /// What has been offered since the last call.
  struct Summary {
    std::size_t taken_bytes = 0;
    std::size_t multiplied_by_ggml = 0;
    bool has_layers = false;
    std::string left;  ///< "52.1 MiB stay with ggml (...)".
  };
  std::optional<Summary> summarize();

 private:
  struct Verdict {
    std::size_t bytes;
    std::string reason;  ///< Empty if it was taken.
  };

  std::mutex mutex_;
  std::map<std::pair<std::string, ggml_op>, Verdict> verdicts_;
  bool has_layers_ = false;
};

/// The process's only one.
Offers& offers();

std::string in_mebibytes(std::size_t bytes);

}  // namespace symfuse::llama
