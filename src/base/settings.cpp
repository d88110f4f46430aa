#include "base/settings.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <initializer_list>
#include <string_view>

#include "base/environment.h"
#include "base/errors.h"
#include "symfuse/info.h"

namespace symfuse::detail {
namespace {

struct Variable {
  const char* name;
  const char* fallback;
  const char* description;
};

constexpr Variable kPe{kOwnLauncher.pe, "0", "this PE's number; set by the launcher"};
constexpr Variable kPes{kOwnLauncher.pes, "1", "the number of PEs; set by the launcher"};
constexpr Variable kRendezvous{"SYMFUSE_RENDEZVOUS", "none", "tcp://host:port where PE 0 listens; set by the launcher"};
constexpr Variable kToken{"SYMFUSE_TOKEN", "none", "the job's secret; needed off loopback; set by the launcher"};
constexpr Variable kTimeout{"SYMFUSE_TIMEOUT", "1800", "seconds that a collective waits for a silent PE; 0 for ever"};
constexpr Variable kWaitTimeout{"SYMFUSE_WAIT_TIMEOUT", "0",
                                "seconds that an OpenSHMEM wait or lock waits; 0 for ever"};
constexpr Variable kThreads{"SYMFUSE_THREADS", "one per core", "threads of each PE"};
constexpr Variable kBind{"SYMFUSE_BIND", "1", "0 leaves threads where the scheduler puts them"};
constexpr Variable kIsa{"SYMFUSE_ISA", "auto",
                        "caps the instruction set: portable, avx2, avxvnni, avx512, avx512bf16, amx or neon"};
constexpr Variable kTransport{"SYMFUSE_TRANSPORT", "auto", "ucx for RDMA, unencrypted; shm, tls or delayed for tests"};
constexpr Variable kInterface{"SYMFUSE_INTERFACE", "the launcher's",
                              "the network between hosts: eth1, an address, or 10.0.0.0/24"};
constexpr Variable kPorts{"SYMFUSE_PORTS", "any", "where PEs listen as they connect, such as 40000-40100"};
constexpr Variable kDirectReads{"SYMFUSE_DIRECT_READS", "1", "0 keeps collectives from calling process_vm_readv"};
constexpr Variable kWorkspace{"SYMFUSE_WORKSPACE", "128M",
                              "the symmetric memory for a team's operators on a PE; K, M or G"};
constexpr Variable kTrace{"SYMFUSE_TRACE", "none", "a JSON file for the job's timeline, which Perfetto opens"};
constexpr std::array kVariables = {&kPe,          &kPes,     &kRendezvous,  &kToken,     &kTimeout,
                                   &kWaitTimeout, &kThreads, &kBind,        &kIsa,       &kTransport,
                                   &kInterface,   &kPorts,   &kDirectReads, &kWorkspace, &kTrace};

std::string value_of(const Variable& variable) { return lookup(variable.name).value_or(variable.fallback); }

std::string lowercase(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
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

Range port_range(const Variable& variable) {
  const std::string text = lowercase(value_of(variable));
  if (text == variable.fallback) return {0, 1};
  int64_t first = 0;
  const char* rest = std::from_chars(text.data(), text.data() + text.size(), first).ptr;
  int64_t last = first;
  if (*rest == '-' && rest[1] != '\0') rest = std::from_chars(rest + 1, text.data() + text.size(), last).ptr;
  require(*rest == '\0' && 1 <= first && first <= last && last <= 65535,
          "{} is \"{}\", expected ports from 1 to 65535, such as 40000-40100", variable.name, value_of(variable));
  return {first, last - first + 1};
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

/// The numbers that `options` leaves open come from `launcher`.
Launch read_launch(const InitOptions& options, const Launcher& launcher) {
  Launch launch{launcher.name, 0, options.pes ? *options.pes : lookup_number<int>(launcher.pes, "1")};
  require(launch.pes >= 1 && launch.pes <= kMaxPes, "a job has 1 to {} PEs, not {}", kMaxPes, launch.pes);
  const bool asked_to_be_alone = options.pes == 1;  // Even under a launcher, whose numbers are for another job.
  require(options.pe || lookup(launcher.pe) || launch.pes == 1, "a job of {} PEs needs {}", launch.pes, launcher.pe);
  launch.pe = options.pe ? *options.pe : asked_to_be_alone ? 0 : lookup_number<int>(launcher.pe, "0");
  require(launch.pe >= 0 && launch.pe < launch.pes, "PE {} is out of range in a job of {}", launch.pe, launch.pes);
  return launch;
}

}  // namespace

Identity read_identity(const InitOptions& options) {
  const Launcher launcher = options.pes ? kOwnLauncher : find_launcher().value_or(kOwnLauncher);
  const Launch launch = read_launch(options, launcher);
  Identity identity;
  identity.launcher = launch.launcher;
  identity.pe = launch.pe;
  identity.pes = launch.pes;
  identity.rendezvous = options.rendezvous.value_or(lookup(kRendezvous.name).value_or(""));
  if (const std::optional<Run> run = Run::current(); run && run->rendezvous == identity.rendezvous) {
    const bool is_outer = launch.launcher != kOwnLauncher.name;
    if (is_outer && !options.rendezvous) identity.rendezvous.clear();  // It is that of another job.
    if (!is_outer && !options.pe && !options.pes) identity.run = run;
  }
  identity.has_pmix = launch.launcher != kOwnLauncher.name && offers_pmix(launcher);
  identity.token = options.token.value_or(lookup(kToken.name).value_or(""));
  identity.timeout = options.timeout
                         ? *options.timeout
                         : Seconds(lookup_number<double>(kTimeout.name, kTimeout.fallback, "a number of seconds"));
  check_timeout(identity.timeout);
  identity.interrupted = options.interrupted;
  return identity;
}

Tuning read_tuning(const InitOptions& options) {
  Tuning tuning;
  tuning.threads = options.threads;
  if (!tuning.threads && lookup(kThreads.name)) tuning.threads = lookup_number<int>(kThreads.name, "");
  const int threads = tuning.threads.value_or(1);
  require(threads >= 1 && threads <= kMaxThreads, "a PE has 1 to {} threads, not {}", kMaxThreads, threads);
  tuning.bind = options.bind ? *options.bind : flag(kBind);
  tuning.core_share = options.core_share;
  require(tuning.core_share.value_or(0) >= 0, "core_share is {}, expected 0 or more", tuning.core_share.value_or(0));
  tuning.isa =
      choice(options.isa, kIsa, {"auto", "portable", "avx2", "avxvnni", "avx512", "avx512bf16", "amx", "neon"});
  tuning.transport = choice(options.transport, kTransport, {"auto", "shm", "tls", "ucx", "delayed"});
  tuning.interface = lookup(kInterface.name).value_or("");
  tuning.ports = port_range(kPorts);
  tuning.direct_reads = flag(kDirectReads);
  tuning.trace = options.trace.value_or(lookup(kTrace.name).value_or(""));
  tuning.workspace_bytes = options.workspace_bytes ? *options.workspace_bytes : byte_count(kWorkspace);
  check_workspace(tuning.workspace_bytes);
  tuning.interrupted_computing = options.interrupted_computing;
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
    std::optional<std::string> value = detail::lookup(variable->name);
    if (value && variable == &detail::kToken) value = "(set)";
    all.push_back({variable->name, variable->fallback, variable->description, value});
  }
  return all;
}

std::optional<symfuse::Launch> symfuse::current_launch() {
  const std::optional<detail::Launcher> launcher = detail::find_launcher();
  if (!launcher) return std::nullopt;
  return detail::read_launch({}, *launcher);
}
