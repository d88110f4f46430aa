#include "base/module.h"

#include <dlfcn.h>

#include <filesystem>
#include <fstream>

#include "base/errors.h"

namespace symfuse::detail {
namespace {

/// Taken when the library is loaded, since its name may be relative to a directory that the program then leaves.
const std::filesystem::path kOwnFolder = [] {
  Dl_info library{};
  ::dladdr(&kOwnFolder, &library);
  std::error_code ignored;
  return std::filesystem::canonical(library.dli_fname != nullptr ? library.dli_fname : "", ignored).parent_path();
}();

/// A portable wheel may link only what every Linux has, so its modules name their other libraries in a list.
bool load_listed_libraries(const std::filesystem::path& module) {
  std::ifstream list(module.string() + ".needs");
  for (std::string library; list >> library;) {
    if (::dlopen(library.c_str(), RTLD_LAZY | RTLD_GLOBAL) == nullptr) return false;
  }
  return true;
}

}  // namespace

void* module_symbol(std::string_view name, const char* symbol, std::string_view need) {
  const std::string file = fmt::format("libsymfuse-{}.so", name);
  // The second place is for a library that has been linked into a program, or moved by a tool that bundles libraries.
  for (const std::filesystem::path& path : {kOwnFolder / file, kOwnFolder / ".." / "lib" / file}) {
    if (std::error_code ignored; !std::filesystem::exists(path, ignored)) continue;
    void* const module = load_listed_libraries(path) ? ::dlopen(path.c_str(), RTLD_NOW | RTLD_NODELETE) : nullptr;
    if (void* const found = module != nullptr ? ::dlsym(module, symbol) : nullptr) return found;
    fail(ErrorCode::kSystem, "{}, which did not load: {}", need, ::dlerror());
  }
  fail(ErrorCode::kSystem, "{}, and this symfuse was built without it ({} is not in {})", need, file,
       kOwnFolder.string());
}

}  // namespace symfuse::detail
