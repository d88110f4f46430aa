#pragma once

#include <optional>

#include "job/node_kernels.h"

namespace symfuse::llama {

/// Joins the job that the environment describes, and carries out PE 0's orders until that has ended. Without
/// `files`, it runs none of ggml's nodes.
void work(const std::optional<KernelFiles>& files);

}  // namespace symfuse::llama
