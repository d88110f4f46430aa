// Some of llama.cpp's programs load the library in GGML_BACKEND_PATH only in some builds. `symfuse llama` preloads this
// file, which has them all do so. It links nothing, and does nothing in a program without ggml, such as a shell.

#include <dlfcn.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

[[gnu::constructor]] void load_back_ends() {
  const char* const path = std::getenv("GGML_BACKEND_PATH");
  void* const load_all = ::dlsym(RTLD_DEFAULT, "ggml_backend_load_all");
  if (load_all == nullptr && std::strncmp(program_invocation_short_name, "llama-", 6) == 0) {
    std::fprintf(stderr,
                 "symfuse: %s has no shared ggml, so it runs without symfuse; build with BUILD_SHARED_LIBS=ON.\n",
                 program_invocation_short_name);
  }
  if (load_all == nullptr || path == nullptr) return;

  // Lazily, so that it can refuse a ggml that lacks some of the functions that it would call.
  void* const backend = ::dlopen(path, RTLD_LAZY);
  void* const score = backend != nullptr ? ::dlsym(backend, "ggml_backend_score") : nullptr;
  if (score == nullptr) std::fprintf(stderr, "symfuse: %s\n", ::dlerror());
  if (score == nullptr || reinterpret_cast<int (*)()>(score)() == 0) ::_exit(EXIT_FAILURE);
  reinterpret_cast<void (*)()>(load_all)();
}

}  // namespace
