// `symfuse llama` preloads this file. It links nothing, and does nothing in a program that is not llama.cpp's, such as
// a shell that starts one. In llama.cpp's programs it
//
// - loads the back end, which only some of them would do by themselves, and no back end from the current folder;
// - gives the user's environment back, for the processes that the program starts;
// - starts the program's copies of itself, as in the server's router mode, through `symfuse llama` again;
// - keeps it from reading a model's whole file, on one thread, before the first tensor loads;
// - tells the back end which GPUs each scheduler has;
// - refuses the calls that would write packed weights.

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

#include "job/variables.h"

namespace symfuse::llama {
namespace {

// What a copy of the program needs, beside the environment that it is given.
constinit std::array<char*, 16> symfuse_command{};  // With room for the program and a null.
constinit char* token_entry = nullptr;

constinit const char* back_end_path = nullptr;
constinit bool has_loaded_back_ends = false;

using NoteUnread = void(const void* mapping, std::size_t bytes);
constinit NoteUnread* note_unread = nullptr;

template <class Function>
Function* find(void* library, const char* name) {
  return reinterpret_cast<Function*>(::dlsym(library, name));
}

/// The first "NAME=value" of the environment in which `next` follows `prefix`, or anything does if that is 0.
char* find_entry(const char* prefix, char next = 0) {
  const std::size_t length = std::strlen(prefix);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (std::strncmp(*entry, prefix, length) == 0 && (next == 0 || (*entry)[length] == next)) return *entry;
  }
  return nullptr;
}

// NOLINTBEGIN(concurrency-mt-unsafe): the program has not started yet.
void remember_command() {
  char* rest = std::getenv(kCommandVariable);
  for (std::size_t i = 0; rest != nullptr && *rest != '\0' && i + 2 < symfuse_command.size(); ++i)
    symfuse_command[i] = ::strsep(&rest, "\n");
}

void restore_environment() {
  while (const char* const entry = find_entry(kUndoPrefix)) {
    char* const users_own = const_cast<char*>(::strchrnul(entry, '='));
    char* const undo_name = ::strndup(entry, users_own - entry);
    if (*users_own == '\0' || ::unsetenv(undo_name) != 0) ::_exit(EXIT_FAILURE);
    users_own[1] != '\0' ? ::putenv(users_own + 1) : ::unsetenv(undo_name + std::strlen(kUndoPrefix));
    std::free(undo_name);
  }
  if (char* const entry = find_entry(kTokenVariable, '=')) {
    token_entry = ::strdup(entry);
    ::unsetenv(kTokenVariable);
    ::explicit_bzero(entry, std::strlen(entry));  // /proc would go on showing it, to the server's tools too.
  }
}
// NOLINTEND(concurrency-mt-unsafe)

/// Ends the program unless the back end at `path` fits its ggml. The back end reads its variables meanwhile.
void open_back_end(const char* path) {
  // Lazily, so that it can refuse a ggml that lacks some of the functions that it would call.
  void* const backend = ::dlopen(path, RTLD_LAZY);
  auto* const score = backend != nullptr ? find<int()>(backend, "ggml_backend_score") : nullptr;
  if (score == nullptr) std::fprintf(stderr, "symfuse: %s\n", ::dlerror());
  if (score == nullptr || score() == 0) ::_exit(EXIT_FAILURE);
  note_unread = find<NoteUnread>(backend, "symfuse_llama_note_unread");
}

/// ggml looks for back ends beside the program, and then in the current folder, where anyone may have left one.
void load_from_elsewhere(void (*load_all)()) {
  const int here = ::open(".", O_PATH | O_CLOEXEC);
  const bool has_left = here >= 0 && ::chdir("/") == 0;
  load_all();
  if (has_left && ::fchdir(here) != 0) ::_exit(EXIT_FAILURE);
  if (here >= 0) ::close(here);
}

/// The file of a loaded library that has `name` in its path, or null.
const char* path_of(const char* name) {
  std::pair<const char*, const char*> name_and_path{name, nullptr};
  const auto note_if_named = [](dl_phdr_info* library, std::size_t /*size*/, void* data) {
    auto& [wanted, path] = *static_cast<decltype(name_and_path)*>(data);
    if (std::strstr(library->dlpi_name, wanted) != nullptr) path = library->dlpi_name;
    return 0;
  };
  ::dl_iterate_phdr(note_if_named, &name_and_path);
  return name_and_path.second;
}

/// A function of a library that has been loaded, or null.
template <class Function>
Function* find_loaded(const char* path, const char* name) {
  void* const library = path != nullptr ? ::dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  return library != nullptr ? find<Function>(library, name) : nullptr;
}

[[gnu::constructor]] void load_back_ends() {
  const char* const entry = find_entry(kBackendVariable, '=');  // Its text outlives its place in the environment.
  if (entry == nullptr) return;
  const char* const path = back_end_path = std::strchr(entry, '=') + 1;
  if (auto* const load_all = find<void()>(RTLD_NEXT, "ggml_backend_load_all")) {
    open_back_end(path);
    remember_command();
    load_from_elsewhere(load_all);
    auto* const load = find<void*(const char*)>(RTLD_DEFAULT, "ggml_backend_load");
    // A script in between may have named another.
    if (const char* const named = std::getenv("GGML_BACKEND_PATH"); named == nullptr || std::strcmp(named, path) != 0)
      load(path);
    restore_environment();
    if (const char* const users_own = std::getenv("GGML_BACKEND_PATH")) load(users_own);
    has_loaded_back_ends = true;
  } else if (std::strncmp(program_invocation_short_name, "llama-", 6) == 0) {
    std::fprintf(stderr,
                 "symfuse: %s has no shared ggml, so it runs without symfuse; build with BUILD_SHARED_LIBS=ON.\n",
                 program_invocation_short_name);
    restore_environment();
  }
}

bool is_this_program(const char* path) {
  struct stat own {};
  struct stat other {};
  return ::stat("/proc/self/exe", &own) == 0 && ::stat(path, &other) == 0 && own.st_dev == other.st_dev &&
         own.st_ino == other.st_ino;
}

/// Two lists that end in null, as one. The caller frees it.
char** concatenate(char* const* first, char* const* second) {
  const auto length = [](char* const* list) {
    std::size_t count = 0;
    while (list != nullptr && list[count] != nullptr) ++count;
    return count;
  };
  auto* const both = static_cast<char**>(std::calloc(length(first) + length(second) + 1, sizeof(char*)));
  if (both != nullptr) std::copy_n(second, length(second), std::copy_n(first, length(first), both));
  return both;
}

[[noreturn]] void refuse(const char* action) {
  std::fprintf(stderr, "symfuse: %s would %s weights that symfuse has packed; run it by itself, without symfuse.\n",
               program_invocation_name, action);
  ::_exit(EXIT_FAILURE);
}

}  // namespace

// These take the place of libc's, ggml's and llama.cpp's functions of the same names.
extern "C" {

[[gnu::visibility("default")]] int posix_spawn(pid_t* pid, const char* path, const posix_spawn_file_actions_t* files,
                                               const posix_spawnattr_t* attributes, char* const* words,
                                               char* const* variables) {
  auto* const spawn = find<decltype(::posix_spawn)>(RTLD_NEXT, "posix_spawn");
  if (symfuse_command[0] == nullptr || words[0] == nullptr || !is_this_program(path))
    return spawn(pid, path, files, attributes, words, variables);
  std::array command = symfuse_command;
  char*& program = *std::ranges::find(command, nullptr);
  program = const_cast<char*>(path);
  char** const all_words = concatenate(command.data(), words + 1);
  char** const all_variables = concatenate(variables, std::array<char*, 2>{token_entry}.data());
  const int error = all_words != nullptr && all_variables != nullptr
                        ? spawn(pid, all_words[0], files, attributes, all_words, all_variables)
                        : ENOMEM;
  std::free(static_cast<void*>(all_words));
  std::free(static_cast<void*>(all_variables));
  return error;
}

/// Only llama.cpp's loader maps a file in this way. The PEs read each tensor as they pack it, and the back end the
/// rest.
[[gnu::visibility("default")]] void* mmap(void* address, std::size_t bytes, int protection, int flags, int file,
                                          off_t offset) noexcept {
  const bool is_a_model = note_unread != nullptr && protection == PROT_READ && flags == (MAP_SHARED | MAP_POPULATE);
  void* const mapping = ::mmap64(address, bytes, protection, is_a_model ? MAP_SHARED : flags, file, offset);
  if (is_a_model && mapping != MAP_FAILED) note_unread(mapping, bytes);
  return mapping;
}

/// A program that opens ggml only as it runs has yet to load the back ends, and may hide ggml from the global scope. It
/// gets those that lie beside ggml.
[[gnu::visibility("default")]] void ggml_backend_load_all() {
  const char* const path = path_of("/libggml.so");
  if (has_loaded_back_ends || path == nullptr) return;
  const char* const folder = strndupa(path, std::string_view(path).rfind('/') + 1);
  find_loaded<void(const char*)>(path, "ggml_backend_load_all_from_path")(folder);
}

[[gnu::visibility("default")]] void* ggml_backend_sched_new(void** backends, void** buffer_types, int count,
                                                            std::size_t graph_size, bool is_parallel, bool offloads) {
  if (auto* const meet = find_loaded<void(void**, int, bool)>(back_end_path, "symfuse_llama_meet_scheduler"))
    meet(backends, count, offloads);
  auto* make = find<decltype(ggml_backend_sched_new)>(RTLD_NEXT, __func__);
  if (make == nullptr) make = find_loaded<decltype(ggml_backend_sched_new)>(path_of("/libggml-base"), __func__);
  return make(backends, buffer_types, count, graph_size, is_parallel, offloads);
}

[[gnu::visibility("default")]] void llama_opt_init() { refuse("train"); }
[[gnu::visibility("default")]] void ggml_backend_rpc_start_server() { refuse("serve"); }
}

}  // namespace symfuse::llama
