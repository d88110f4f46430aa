#include "kernels/cpu/isa.h"

namespace symfuse::detail {

const KernelTable& select_kernels(std::string_view cap) {
  const KernelTable* chosen = &kPortableKernels;
  for (const KernelTable* table : runnable_kernels()) {
    const std::string_view isa = table->isa;
    if (cap == "auto" || cap == isa || (cap == "avx512" && isa == "avx2")) chosen = table;
  }
  return *chosen;
}

}  // namespace symfuse::detail
