#include <fcntl.h>
#include <unistd.h>

#include "launcher.h"
#include "options.h"
#include "usage_error.h"

namespace symfuse::cli {

int execute(const RunFlags& flags) {
  if (flags.command.empty()) throw UsageError("run needs a program, as in: symfuse run -n 2 ./a.out");
  const Ending ending = launch(flags, flags.pes, [&](int pe) {
    const int nothing = pe != 0 ? ::open("/dev/null", O_RDONLY | O_CLOEXEC) : -1;  // The input is PE 0's.
    if (nothing >= 0) ::dup2(nothing, STDIN_FILENO);
    return become(flags.command, pe != flags.first_pe);
  });
  if (ending.status != 0 && ending.signal == 0) {
    fmt::print(stderr, "symfuse: PE {} exited with status {}\n", ending.pe, ending.status);
  }
  return ending.status;
}

}  // namespace symfuse::cli
