#pragma once

#include <functional>

#include "options.h"

namespace symfuse::cli {

/// How many of a job of `pes` this command starts.
int count_local_pes(const MeetingFlags& flags, int pes);

/// How a PE ended.
struct Ending {
  int pe = 0;
  int status = 0;  ///< As a shell gives it: 128 + the signal, if one killed it.
  int signal = 0;
  bool interrupted = false;  ///< By a signal that the launcher passed on.
};

/// Runs `body(pe)` in a child process for each PE that `flags` give this command, with the variables that `init`
/// reads, and waits for them all. Returns the first failure, or a status of 0.
///
/// Signals are passed on. After a failure the others get two seconds to report it, and are then ended. The children
/// die with this process, which must have no other threads.
Ending launch(const MeetingFlags& flags, int pes, const std::function<int(int pe)>& body);

/// Replaces this process with a program. If that fails, it says why unless `quiet`, and returns a shell's status for
/// it.
int become(std::vector<std::string> command, bool quiet = false);

/// For the programs that this one starts. It has one thread then.
void set_variable(const char* name, const std::string& value);

}  // namespace symfuse::cli
