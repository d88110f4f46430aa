#include "base/settings.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <initializer_list>
#include <string_view>

#include "base/errors.h"
#include "symfuse/info.h"

namespace symfuse::detail {
namespace {

struct Variable {
  const char* name;
  const char* fallback;
  const char* description;
};

constexpr Variable kPe{"SYMFUSE_PE", "0", "this PE's number; set by the launcher"};
constexpr Variable kPes{"SYMFUSE_PES", "1", "the number of PEs; set by the launcher"};
constexpr Variable kRendezvous{"SYMFUSE_RENDEZVOUS", "none", "tcp://host:port where PE 0 listens; set by the launcher"};
constexpr Variable kToken{"SYMFUSE_TOKEN", "none", "the job's secret; needed off loopback; set by the launcher"};
constexpr Variable kTimeout{"SYMFUSE_TIMEOUT", "1800", "seconds that a collective waits for a silent PE; 0 for ever"};
constexpr Variable kWaitTimeout{"SYMFUSE_WAIT_TIMEOUT", "0",
                                "seconds that an OpenSHMEM wait or lock waits; 0 for ever"};
constexpr Variable kThreads{"SYMFUSE_THREADS", "one per core", "threads of each PE"};
constexpr Variable kBind{"SYMFUSE_BIND", "1", "0 leaves threads where the scheduler puts them"};
constexpr Variable kIsa{"SYMFUSE_ISA", "auto",
                        "caps the instruction set: portable, avx2, avx512, avx512bf16, amx or neon"};
constexpr Variable kTransport{"SYMFUSE_TRANSPORT", "auto", "shm or ucx for all PEs, or delayed to test protocols"};
constexpr Variable kWorkspace{"SYMFUSE_WORKSPACE", "128M",
                              "the symmetric memory for a team's operators on a PE; K, M or G"};
constexpr Variable kTrace{"SYMFUSE_TRACE", "none", "a JSON file for the job's timeline, which Perfetto opens"};
constexpr std::array kVariables = {&kPe,      &kPes,  &kRendezvous, &kToken,     &kTimeout,   &kWaitTimeout,
                                   &kThreads, &kBind, &kIsa,        &kTransport, &kWorkspace, &kTrace};

/// The value without the blanks that an edited file leaves around it. An empty one counts as not set.
std::optional<std::string> lookup(const char* name) {
  const char* raw = std::getenv(name);
  const std::string_view text = raw != nullptr ? raw : "";
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return std::nullopt;
  return std::string(text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first));
}

std::optional<std::string> lookup(const Variable& variable) { return lookup(variable.name); }

std::string value_of(const Variable& variable) { return lookup(variable).value_or(variable.fallback); }

std::string lowercase(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

template <class Number>
Number number(const Variable& variable, std::string_view expected) {
  const std::string text = value_of(variable);
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc{} && *end == '\0', "{} is \"{}\", expected {}", variable.name, text, expected);
  return value;
}

int64_t byte_count(const Variable& variable) {
  const std::string text = lowercase(value_of(variable));
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  std::string_view unit = end;
  if (unit.starts_with(' ')) unit.remove_prefix(1);
  if (const std::size_t power = unit.empty() ? -1 : std::string_view("kmg").find(unit[0]); power < 3) {
    value *= static_cast<double>(kKiB << (10 * power));
    unit.remove_prefix(unit.substr(1) == "ib" ? 2 : 1);
  }
  require(error == std::errc{} && (unit.empty() || unit == "b") && value >= 0 && value < 0x1p62,
          "{} is \"{}\", expected a size such as 65536, 512K, 128M or 2G", variable.name, value_of(variable));
  return static_cast<int64_t>(value);
}

std::string choice(const std::optional<std::string>& given, const Variable& variable,
                   std::initializer_list<std::string_view> choices) {
  const std::string text = given ? *given : value_of(variable);
  std::string chosen = lowercase(text);
  if (std::find(choices.begin(), choices.end(), chosen) != choices.end()) return chosen;
  std::string list;
  for (const std::string_view name : choices) list += fmt::format("{}{}", list.empty() ? "" : ", ", name);
  fail(ErrorCode::kInvalidArgument, "{} is \"{}\", expected one of {}", variable.name, text, list);
}

bool flag(const Variable& variable) {
  const std::string text = choice(std::nullopt, variable, {"0", "1", "false", "true", "off", "on", "no", "yes"});
  return text == "1" || text == "true" || text == "on" || text == "yes";
}

/// How a launcher numbers its processes.
struct Numbering {
  const char* launcher;
  const char* sign;  ///< A variable that only this launcher sets.
  const char* pe;
  const char* pes;
};

/// From the inside out: torchrun and mpirun may themselves run under srun.
constexpr std::array<Numbering, 5> kNumberings = {{
    {"symfuse", kPes.name, kPe.name, kPes.name},
    {"torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"},
    {"mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
    {"mpirun", "PMI_SIZE", "PMI_RANK", "PMI_SIZE"},
}};

const Numbering* find_numbering() {
  for (const Numbering& numbering : kNumberings) {
    const std::optional<std::string> sign = lookup(numbering.sign);
    // A step of one task is how people get a shell on a cluster.
    if (sign) return std::string_view(numbering.launcher) == "srun" && sign == "1" ? nullptr : &numbering;
  }
  return nullptr;
}

int whole_number(const char* name, const char* fallback) { return number<int>({name, fallback, ""}, "a whole number"); }

/// The numbers that `options` leaves open come from the launcher.
Launch read_launch(const InitOptions& options) {
  const Numbering* const found = options.pes ? nullptr : find_numbering();
  const Numbering& numbering = found != nullptr ? *found : kNumberings[0];
  Launch launch{numbering.launcher, 0, options.pes ? *options.pes : whole_number(numbering.pes, "1")};
  require(launch.pes >= 1 && launch.pes <= kMaxPes, "a job has 1 to {} PEs, not {}", kMaxPes, launch.pes);
  const bool asked_to_be_alone = options.pes == 1;  // Even under a launcher, whose numbers are for another job.
  require(options.pe || lookup(numbering.pe) || launch.pes == 1, "a job of {} PEs needs {}", launch.pes, numbering.pe);
  launch.pe = options.pe ? *options.pe : asked_to_be_alone ? 0 : whole_number(numbering.pe, "0");
  require(launch.pe >= 0 && launch.pe < launch.pes, "PE {} is out of range in a job of {}", launch.pe, launch.pes);
  return launch;
}

}  // namespace

Identity read_identity(const InitOptions& options) {
  const Launch launch = read_launch(options);
  Identity identity;
  identity.launcher = launch.launcher;
  identity.pe = launch.pe;
  identity.pes = launch.pes;
  identity.rendezvous = options.rendezvous.value_or(lookup(kRendezvous).value_or(""));
  identity.token = options.token.value_or(lookup(kToken).value_or(""));
  identity.timeout = options.timeout ? *options.timeout : Seconds(number<double>(kTimeout, "a number of seconds"));
  check_timeout(identity.timeout);
  identity.interrupted = options.interrupted;
  return identity;
}

Tuning read_tuning(const InitOptions& options) {
  Tuning tuning;
  tuning.threads = options.threads;
  if (!tuning.threads && lookup(kThreads)) tuning.threads = number<int>(kThreads, "a whole number");
  const int threads = tuning.threads.value_or(1);
  require(threads >= 1 && threads <= kMaxThreads, "a PE has 1 to {} threads, not {}", kMaxThreads, threads);
  tuning.bind = options.bind ? *options.bind : flag(kBind);
  tuning.core_share = options.core_share;
  require(tuning.core_share.value_or(0) >= 0, "core_share is {}, expected 0 or more", tuning.core_share.value_or(0));
  tuning.isa = choice(options.isa, kIsa, {"auto", "portable", "avx2", "avx512", "avx512bf16", "amx", "neon"});
  tuning.transport = choice(options.transport, kTransport, {"auto", "shm", "ucx", "delayed"});
  tuning.trace = options.trace.value_or(lookup(kTrace).value_or(""));
  tuning.workspace_bytes = options.workspace_bytes ? *options.workspace_bytes : byte_count(kWorkspace);
  check_workspace(tuning.workspace_bytes);
  tuning.interrupted = options.interrupted;
  return tuning;
}

void check_timeout(Seconds timeout) {
  require(timeout.count() >= 0, "the timeout is {} s, expected 0 (for none) or more", timeout.count());
}

void check_workspace(int64_t bytes) {
  require(bytes >= kKiB, "the workspace is {} bytes, expected at least {}", bytes, kKiB);
}

}  // namespace symfuse::detail

std::vector<symfuse::Setting> symfuse::settings() {
  std::vector<Setting> all;
  for (const detail::Variable* variable : detail::kVariables) {
    std::optional<std::string> value = detail::lookup(*variable);
    if (value && variable == &detail::kToken) value = "(set)";
    all.push_back({variable->name, variable->fallback, variable->description, value});
  }
  return all;
}

std::optional<symfuse::Launch> symfuse::current_launch() {
  if (detail::find_numbering() == nullptr) return std::nullopt;
  return detail::read_launch({});
}
