#include <array>
#include <cstdlib>
#include <utility>

#include "base/module.h"
#include "runtime/transport/network/ucx_wire.h"

namespace symfuse::detail {
namespace {

/// UCX reads these as it is loaded. Otherwise it installs signal handlers, patches mmap, and prints to standard output.
constexpr std::array<std::pair<const char*, const char*>, 5> kManners = {{
    {"UCX_HANDLE_ERRORS", "none"},
    {"UCX_DEBUG_SIGNO", "0"},
    {"UCX_MEM_EVENTS", "n"},
    {"UCX_VFS_ENABLE", "n"},
    {"UCX_LOG_LEVEL", "fatal"},
}};

/// Sets those that the user has not, while it lives, so that no child process inherits them.
class Manners {
 public:
  Manners() {
    for (const auto& [name, value] : kManners) {
      // NOLINTNEXTLINE(concurrency-mt-unsafe): UCX reads these as it loads, and has no other way to take them.
      if (std::getenv(name) == nullptr && ::setenv(name, value, 0) == 0) ours_.push_back(name);
    }
  }
  Manners(const Manners&) = delete;
  Manners& operator=(const Manners&) = delete;
  ~Manners() {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): as above.
    for (const char* name : ours_) ::unsetenv(name);
  }

 private:
  std::vector<const char*> ours_;
};

}  // namespace

std::unique_ptr<Wire> open_ucx_wire(const UcxOptions& options, Wire::Listener& listener) {
  static OpenUcxWire* const open = [] {
    const Manners manners;
    return load_module<OpenUcxWire>("ucx", "symfuse_open_wire", "SYMFUSE_TRANSPORT=ucx needs UCX");
  }();
  return std::unique_ptr<Wire>(open(options, listener));
}

}  // namespace symfuse::detail
