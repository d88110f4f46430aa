#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

#include <symfuse/info.h>

#include "job/worker.h"
#include "launcher.h"
#include "options.h"
#include "report.h"
#include "usage_error.h"

namespace symfuse::cli {
namespace {

namespace fs = std::filesystem;

void append(const char* variable, const std::string& value) {
  const char* const before = std::getenv(variable);
  set_variable(variable, before != nullptr && *before != '\0' ? fmt::format("{}:{}", before, value) : value);
}

fs::path library_folder() {
  Dl_info library{};
  ::dladdr(version().data(), &library);
  return fs::canonical(library.dli_fname).parent_path();
}

void have_program_load_back_end(const LlamaFlags& flags) {
  const fs::path preload = library_folder() / "libggml-symfuse-preload.so";
  if (!fs::exists(preload))
    throw UsageError(
        "this symfuse has no back end for llama.cpp; build it with SYMFUSE_LLAMA_SOURCE set to its sources");
  if (preload.native().find(':') != std::string::npos)
    throw UsageError("{} has a colon in its path, which LD_PRELOAD cannot hold", preload.native());
  const fs::path backend = flags.backend.value_or(preload.parent_path() / "libggml-symfuse.so");
  if (!fs::is_regular_file(backend)) throw UsageError("the back end {} is not a file", backend.native());
  set_variable("GGML_BACKEND_PATH", fs::absolute(backend));
  const bool has_blank = preload.native().find(' ') != std::string::npos;  // Only LD_PRELOAD would split it there.
  if (has_blank) append("LD_LIBRARY_PATH", preload.parent_path());
  append("LD_PRELOAD", has_blank ? preload.filename() : preload);
}

/// A flag with which llama.cpp places its threads itself, and so would put them on the workers' cores.
std::optional<std::string> placing_flag(const LlamaFlags& flags) {
  const auto flag = std::ranges::find_if(flags.command, [](std::string_view word) {
    return word == "--numa" || word == "-C" || word == "-Cb" || word == "-Cr" || word == "-Crb" ||
           word.starts_with("--cpu-mask") || word.starts_with("--cpu-range");
  });
  if (flag != flags.command.end()) return *flag;
  if (std::getenv("LLAMA_ARG_NUMA") != nullptr) return "LLAMA_ARG_NUMA";
  return std::nullopt;
}

/// The back end starts the job and this host's workers when a model loads. So every process that loads one, as those of
/// a routing server do, has its own.
void describe_job(const LlamaFlags& flags, int pes) {
  const int local_pes = count_local_pes(flags, pes);
  if (local_pes < pes && !flags.rendezvous) throw UsageError("PEs that other commands start need a --rendezvous");
  if (local_pes == pes && flags.rendezvous)
    throw UsageError("--rendezvous is for PEs that other commands start, and without --local-pes there are none");
  if (const std::optional<std::string> flag = placing_flag(flags); flag && local_pes > 1)
    throw UsageError("{} would move threads onto the workers' cores: drop it, or run one PE on this host", *flag);
  set_variable(llama::kPesVariable, std::to_string(pes));
  set_variable(llama::kLocalPesVariable, std::to_string(local_pes));
  set_variable(llama::kProgramVariable, fs::read_symlink("/proc/self/exe"));
  if (flags.rendezvous) set_variable("SYMFUSE_RENDEZVOUS", *flags.rendezvous);
  // Whatever -t says: threads beyond PE 0's cores would wait for each other at every node of the graph.
  if (local_pes > 1) set_variable("OMP_THREAD_LIMIT", std::to_string(machine_info(local_pes).shares[0].threads));
}

int run_workers(const LlamaFlags& flags) {
  if (!flags.command.empty())
    throw UsageError("{} must be PE 0, but --first-pe is {}", flags.command[0], flags.first_pe);
  if (!flags.pes || !flags.rendezvous) throw UsageError("workers need the --pes and the --rendezvous of their job");
  const auto work = [] {
    llama::work();
    return kSuccess;
  };
  return launch(flags, *flags.pes, [&](int /*pe*/) { return report_errors(work); }).status;
}

}  // namespace

int execute(const LlamaFlags& flags) {
  if (flags.first_pe > 0) return run_workers(flags);
  if (flags.command.empty()) throw UsageError("llama needs a program, as in: symfuse llama llama-server -m model.gguf");
  describe_job(flags, flags.pes.value_or(placing_flag(flags) ? 1 : machine_info().numa_nodes));
  have_program_load_back_end(flags);
  return become(flags.command);
}

}  // namespace symfuse::cli
