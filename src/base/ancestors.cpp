#include "base/ancestors.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/environment.h"

namespace symfuse::detail {
namespace {

Ancestor read_ancestor(pid_t pid, int generations) {
  Ancestor ancestor{pid, 0, generations, {}, {}};
  std::ifstream environment(fmt::format("/proc/{}/environ", pid));
  for (std::string entry; std::getline(environment, entry, '\0');) {
    const std::size_t sign = entry.find('=');
    ancestor.variables.emplace(entry.substr(0, sign), entry.substr(sign + 1));
  }
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  for (std::string key, rest; status >> key && std::getline(status >> std::ws, rest);) {
    if (key == "Name:") ancestor.program = rest;
    if (key == "PPid:") ancestor.parent = std::stoi(rest);
  }
  return ancestor;
}

}  // namespace

Ancestor origin_of(std::initializer_list<const char*> variables) {
  Ancestor ancestor = read_ancestor(::getppid(), 0);
  const auto is_inherited = [&](const char* name) {
    const auto theirs = ancestor.variables.find(name);
    return theirs != ancestor.variables.end() && theirs->second == lookup(name).value_or("");
  };
  while (std::ranges::all_of(variables, is_inherited))
    ancestor = read_ancestor(ancestor.parent, ancestor.generations + 1);
  return ancestor;
}

}  // namespace symfuse::detail
