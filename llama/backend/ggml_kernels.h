#pragma once

#include "job/node_kernels.h"

namespace symfuse::llama {

/// On the CPU back end in `library`, a handle of `dlopen` for the file at `path`.
NodeKernels* make_ggml_kernels(void* library, const char* path);

}  // namespace symfuse::llama
