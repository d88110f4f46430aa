#include <dlfcn.h>
#include <sys/prctl.h>

#include <csignal>
#include <cstdlib>
#include <cstring>

#include <symfuse/info.h>

#include "job/program_settings.h"
#include "job/variables.h"
#include "job/worker.h"
#include "launcher.h"
#include "options.h"
#include "report.h"
#include "usage_error.h"

namespace symfuse::cli {
namespace {

namespace fs = std::filesystem;

/// Sets a variable for llama.cpp's program alone. Its children get the user's value again.
void lend(const char* variable, const std::string& value) {
  const std::string undo = fmt::format("{}{}", llama::kUndoPrefix, variable);
  const char* const users_own = std::getenv(variable);
  if (std::getenv(undo.c_str()) == nullptr)  // Under another `symfuse llama`, the present value is not the user's.
    set_variable(undo.c_str(), users_own != nullptr ? fmt::format("{}={}", variable, users_own) : "");
  set_variable(variable, value);
}

void append(const char* variable, const std::string& value) {
  const char* const before = std::getenv(variable);
  lend(variable, before != nullptr && *before != '\0' ? fmt::format("{}:{}", before, value) : value);
}

fs::path library_folder() {
  Dl_info library{};
  ::dladdr(version().data(), &library);
  return fs::canonical(library.dli_fname).parent_path();
}

fs::path backend_of(const LlamaFlags& flags) {
  const fs::path backend = flags.backend.value_or(library_folder() / "libggml-symfuse.so");
  if (!fs::is_regular_file(backend)) throw UsageError("the back end {} is not a file", backend.native());
  return fs::absolute(backend);
}

void have_program_load_back_end(const LlamaFlags& flags) {
  const fs::path preload = library_folder() / "libggml-symfuse-preload.so";
  if (!fs::exists(preload))
    throw UsageError(
        "this symfuse has no back end for llama.cpp; build it with SYMFUSE_LLAMA_SOURCE set to its sources");
  if (preload.native().find(':') != std::string::npos)
    throw UsageError("{} has a colon in its path, which LD_PRELOAD cannot hold", preload.native());
  const fs::path backend = backend_of(flags);
  lend(llama::kBackendVariable, backend);
  // For a program that opens ggml only as it runs, and so hides it from the preloaded file.
  lend("GGML_BACKEND_PATH", backend);
  const bool has_blank = preload.native().find(' ') != std::string::npos;  // Only LD_PRELOAD would split it there.
  if (has_blank) append("LD_LIBRARY_PATH", preload.parent_path());
  append("LD_PRELOAD", has_blank ? preload.filename() : preload);
}

int default_pes(const LlamaFlags& flags) {
  const int pes = machine_info().recommended_pes;
  if (pes == 1) return pes;
  std::string reason;
  if (const auto placing = llama::setting_that_places_threads(flags.command)) {
    reason = fmt::format("with {} llama.cpp places its threads itself", *placing);
  } else if (const auto unsharing = llama::setting_that_leaves_work_unshared(flags.command)) {
    reason = fmt::format("with {} ggml has heavy work that PEs cannot share", *unsharing);
  } else {
    return pes;
  }
  fmt::print(stderr, "symfuse: {}, so it runs as 1 PE, not {}.\n", reason, pes);
  return 1;
}

/// The words that start another program as this one is started.
std::string command_before_program(const LlamaFlags& flags) {
  std::string words = fmt::format("{}\nllama\n", fs::read_symlink("/proc/self/exe").native());
  if (flags.pes) words += fmt::format("--pes={}\n", *flags.pes);
  if (flags.local_pes) words += fmt::format("--local-pes={}\n", *flags.local_pes);
  if (flags.rendezvous) words += fmt::format("--rendezvous={}\n", *flags.rendezvous);
  if (flags.backend) words += fmt::format("--backend={}\n", fs::absolute(*flags.backend).native());
  return words + "--\n";
}

/// The back end starts the job and this host's workers when a model loads. So every process that loads one, as those of
/// a routing server do, has its own.
void describe_job(const LlamaFlags& flags, int pes) {
  const int local_pes = count_local_pes(flags, pes);
  if (local_pes < pes && !flags.rendezvous) throw UsageError("PEs that other commands start need a --rendezvous");
  if (local_pes == pes && flags.rendezvous)
    throw UsageError("--rendezvous is for PEs that other commands start, and without --local-pes there are none");
  if (const auto setting = llama::setting_that_places_threads(flags.command); setting && local_pes > 1)
    throw UsageError("{} would move threads onto the workers' cores: drop it, or run one PE on this host", *setting);
  lend(llama::kPesVariable, std::to_string(pes));
  lend(llama::kLocalPesVariable, std::to_string(local_pes));
  lend(llama::kCommandVariable, command_before_program(flags));
  if (flags.rendezvous) lend("SYMFUSE_RENDEZVOUS", *flags.rendezvous);
  // Whatever -t says: threads beyond PE 0's cores would wait for each other at every node of the graph.
  if (local_pes > 1) lend("OMP_THREAD_LIMIT", std::to_string(machine_info(local_pes).shares[0].threads));
}

/// /proc shows the environment that a process started with, also to the tools of a server on this host.
void hide_token() {
  char* const token = std::getenv(llama::kTokenVariable);
  if (token == nullptr) return;
  set_variable(llama::kTokenVariable, token);
  if (std::getenv(llama::kTokenVariable) != token) ::explicit_bzero(token, std::strlen(token));
}

int run_workers(const LlamaFlags& flags) {
  if (!flags.command.empty())
    throw UsageError("{} must be PE 0, but --first-pe is {}", flags.command[0], flags.first_pe);
  if (!flags.pes || !flags.rendezvous) throw UsageError("workers need the --pes and the --rendezvous of their job");
  std::optional<llama::KernelFiles> files;
  if (flags.ggml) {
    if (!fs::is_regular_file(*flags.ggml)) throw UsageError("--ggml {} is not a file", flags.ggml->native());
    files = {backend_of(flags), fs::absolute(*flags.ggml)};
    // ggml brings OpenMP, which would move a worker's threads off its cores, or leave some of those idle.
    for (const char* const name :
         {"OMP_PROC_BIND", "OMP_PLACES", "OMP_THREAD_LIMIT", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"})
      ::unsetenv(name);  // NOLINT(concurrency-mt-unsafe): there is one thread.
  }
  hide_token();
  // The launcher passes this on, since a worker that has been stopped would never see that PE 0 has ended.
  if (std::getenv(llama::kLeaderVariable) != nullptr) ::prctl(PR_SET_PDEATHSIG, SIGCONT);
  const auto work = [&] {
    llama::work(files);
    return kSuccess;
  };
  return launch(flags, *flags.pes, [&](int /*pe*/) { return report_errors(work); }).status;
}

}  // namespace

int execute(const LlamaFlags& flags) {
  if (flags.first_pe > 0) return run_workers(flags);
  if (flags.command.empty()) throw UsageError("llama needs a program, as in: symfuse llama llama-server -m model.gguf");
  if (flags.ggml) throw UsageError("--ggml is for workers, and {} has its own", flags.command[0]);
  describe_job(flags, flags.pes ? *flags.pes : default_pes(flags));
  have_program_load_back_end(flags);
  return become(flags.command);
}

}  // namespace symfuse::cli
