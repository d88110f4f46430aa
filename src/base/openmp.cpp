#include "base/openmp.h"

#include <dlfcn.h>
#include <link.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <memory>
#include <string>
#include <vector>

#include "base/ancestors.h"
#include "base/environment.h"

namespace symfuse::detail {
namespace {

constexpr std::array kGnuVariables = {"OMP_PLACES", "GOMP_CPU_AFFINITY", "OMP_PROC_BIND"};

/// The files of the OpenMP runtimes in this process. Python loads them privately, and wheels give them a suffix, so
/// neither a global symbol nor a fixed name would find them.
std::vector<std::string> loaded_runtimes() {
  std::vector<std::string> files;
  const auto note = [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
    const std::string_view path = library->dlpi_name;
    const std::string_view name = path.substr(path.rfind('/') + 1);
    if (name.starts_with("libgomp") || name.starts_with("libomp") || name.starts_with("libiomp"))
      static_cast<std::vector<std::string>*>(found)->emplace_back(path);
    return 0;
  };
  ::dl_iterate_phdr(note, &files);
  return files;
}

std::vector<CpuSet> places_of(const std::string& runtime) {
  const auto close = [](void* handle) { ::dlclose(handle); };
  const std::unique_ptr<void, decltype(close)> library(::dlopen(runtime.c_str(), RTLD_LAZY | RTLD_NOLOAD));
  const auto find = [&](const char* name) { return library ? ::dlsym(library.get(), name) : nullptr; };
  auto* const count_places = reinterpret_cast<int (*)()>(find("omp_get_num_places"));
  auto* const count_cpus = reinterpret_cast<int (*)(int)>(find("omp_get_place_num_procs"));
  auto* const list_cpus = reinterpret_cast<void (*)(int, int*)>(find("omp_get_place_proc_ids"));
  if (count_places == nullptr || count_cpus == nullptr || list_cpus == nullptr) return {};
  std::vector<CpuSet> places(count_places());
  for (int place = 0; place < std::ssize(places); ++place) {
    std::vector<int> cpus(count_cpus(place));
    list_cpus(place, cpus.data());
    for (const int cpu : cpus) places[place].add(cpu);
  }
  return places;
}

/// Those of `cpus` that exist, and that the process's cpuset allows.
CpuSet granted_of(const CpuSet& cpus) {
  const CpuSet before = CpuSet::of_thread();
  cpus.bind();
  const CpuSet granted = CpuSet::of_thread();
  before.bind();
  return granted;
}

/// All places of the runtime whose first place is `own`, or else `own`.
CpuSet with_other_places(const CpuSet& own) {
  CpuSet cpus = own;
  for (const std::string& runtime : loaded_runtimes()) {
    const std::vector<CpuSet> places = places_of(runtime);
    if (CpuSet::of_thread() != own) own.bind();  // LLVM's runtime binds a thread at its first question.
    if (places.empty() || places.front() != own) continue;
    for (const CpuSet& place : places) cpus.add(place);
  }
  return granted_of(cpus);  // GNU's runtime takes GOMP_CPU_AFFINITY's list as it is.
}

std::string variable_of(const Ancestor& process, const char* name) {
  const auto entry = process.variables.find(name);
  return entry != process.variables.end() ? entry->second : "";
}

bool asks_for_binding(const Ancestor& process) {
  return ::strcasecmp(variable_of(process, "OMP_PROC_BIND").c_str(), "false") != 0 &&
         std::ranges::any_of(kGnuVariables, [&](const char* name) { return !variable_of(process, name).empty(); });
}

/// A CPU of the place to which OpenMP binds `process` if that starts with `cpus`.
int first_place_in(const CpuSet& cpus, const Ancestor& process) {
  for (const char* name : kGnuVariables) {
    const std::string list = variable_of(process, name);
    const std::size_t first = list.find_first_not_of("{ ");
    int cpu = 0;
    if (first != std::string::npos && std::from_chars(&list[first], list.data() + list.size(), cpu).ec == std::errc{})
      return cpu;
  }
  return cpus.lowest();
}

/// A shell records in `_` the first program of the command.
bool was_started_by_a_placing_tool(const Ancestor& process) {
  const std::string command = variable_of(process, "_");
  return command.ends_with("/taskset") || command.ends_with("/numactl") || command.ends_with("/hwloc-bind");
}

/// torchrun imports PyTorch, so OpenMP binds it, and its workers start on that one place. What it had before is
/// recorded nowhere, but that is what its own parent has, unless there is a sign that it was started on fewer.
CpuSet before_torchrun_was_bound(const CpuSet& own) {
  const Ancestor torchrun = origin_of({"TORCHELASTIC_RUN_ID"});
  if (!asks_for_binding(torchrun) || CpuSet::of_thread(torchrun.pid) != own) return own;
  // The first process of a container has no parent there, and starts on all of its CPUs.
  const CpuSet cpus = torchrun.parent != 0 ? CpuSet::of_thread(torchrun.parent) : granted_of(CpuSet::all());
  const bool started_there = cpus.intersects(own) && own.contains(first_place_in(cpus, torchrun));
  return started_there && !was_started_by_a_placing_tool(torchrun) ? cpus : own;
}

}  // namespace

CpuSet usable_cpus() {
  const CpuSet own = CpuSet::of_thread();
  const bool may_be_bound =
      std::ranges::any_of(kGnuVariables, [](const char* name) { return lookup(name).has_value(); }) ||
      lookup("KMP_AFFINITY");
  if (!may_be_bound || Binding::exists_for(own)) return own;
  const CpuSet cpus = with_other_places(own);
  return cpus == own && lookup("TORCHELASTIC_RUN_ID") ? before_torchrun_was_bound(own) : cpus;
}

}  // namespace symfuse::detail
