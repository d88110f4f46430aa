#pragma once

#include <string_view>

namespace symfuse::detail {

/// Loads libsymfuse-`name`.so, which lies beside this library, for good, and returns its `symbol`. Modules hold what
/// links UCX, PMIx or CUDA, so that the library runs without those. If it cannot, the error starts with `need`, which
/// says who wanted it: "a job under mpirun needs PMIx".
void* module_symbol(std::string_view name, const char* symbol, std::string_view need);

template <class Function>
Function* load_module(std::string_view name, const char* entry, std::string_view need) {
  return reinterpret_cast<Function*>(module_symbol(name, entry, need));
}

}  // namespace symfuse::detail

/// Marks a module's entry point.
#define SYMFUSE_MODULE_ENTRY extern "C" __attribute__((visibility("default")))
