#include "symfuse/threads.h"

#include <utility>

#include "base/openmp.h"
#include "runtime/group.h"

namespace symfuse {

void use_threads(const Team& team, ForkJoin fork_join) {
  detail::Group::of(team).job().borrow_threads(std::move(fork_join));
}

void bind_thread(const Team& team) { detail::Group::of(team).job().bind_thread(); }

void undo_openmp_binding() { detail::usable_cpus().bind(); }

}  // namespace symfuse
