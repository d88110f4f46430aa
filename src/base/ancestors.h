#pragma once

#include <sys/types.h>

#include <initializer_list>
#include <map>
#include <string>

namespace symfuse::detail {

/// A process above this one, as /proc shows it. What /proc hides is empty.
struct Ancestor {
  pid_t pid = 0;
  pid_t parent = 0;     ///< 0 if there is none, or it is outside the container.
  int generations = 0;  ///< Between it and this process.
  std::string program;
  std::map<std::string, std::string> variables;  ///< Those that it started with.
};

/// The process that gave this one its values of `variables`: the nearest ancestor that did not start with them.
Ancestor origin_of(std::initializer_list<const char*> variables);

}  // namespace symfuse::detail
