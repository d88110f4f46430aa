// Starting, ending and asking about the library.

#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "openshmem/globals.h"
#include "openshmem/remote.h"
#include "symfuse/openshmem/shmem.h"

namespace symfuse::openshmem {
namespace {

const char* why_not_running = "it was called before shmem_init";
int starts = 0;  ///< Calls of shmem_init that shmem_finalize has not yet matched.

/// These outlive the job, since programs ask for them to print their results.
struct {
  int pe = -1;
  int pes = -1;
} identity;

bool anywhere(const Team& world, bool condition) {
  int any = condition ? 1 : 0;
  world.all_reduce({&any, {1}}, {&any, {1}}, {.op = ReduceOp::kMax});
  return any != 0;
}

int first_mapped(const Area& area) {
  const auto mapped = [](const std::byte* peer) { return peer != nullptr; };
  return static_cast<int>(std::find_if(area.peers.begin(), area.peers.end(), mapped) - area.peers.begin());
}

void finalize(Library& library) {
  library.watcher.reset();  // From here on, peers leave.
  library.world.quiet();
  for (int pe = 0; pe < library.pes; ++pe) {
    const Target count({&library.controls, offsetof(Control, finalizing)}, pe);
    if (pe != library.pe) post<AtomicOp::kAdd>(library, count, std::uint32_t{1});
  }
  library.world.close();
  starts = 0;
  why_not_running = "it was called after shmem_finalize";
  delete std::exchange(running, nullptr);
}

/// Old programs end without shmem_finalize. One that fails must not wait for PEs that may be waiting for it.
void at_exit(int status, void* /*unused*/) {
  if (running == nullptr || is_ending()) return;
  note_exit();
  enter("exit", [&](Library& library) { status == 0 ? finalize(library) : abandon(library.world, status); });
}

void in_forked_child() {
  if (std::exchange(running, nullptr) != nullptr)
    why_not_running = "it was called in a forked child, which is not a PE";
}

void start(const char* routine, int level) try {
  require(level >= SHMEM_THREAD_SINGLE && level <= SHMEM_THREAD_MULTIPLE, "{} is not a thread level", level);
  if (starts++ > 0 && running == nullptr) refuse_outside_job();
  if (running != nullptr) return;
  running = new Library(read_environment(), level);
  if (identity.pe < 0) {
    ::on_exit(at_exit, nullptr);
    ::pthread_atfork(nullptr, nullptr, in_forked_child);
  }
  identity = {running->pe, running->pes};
  running->watcher = std::make_unique<Watcher>(running->port);
  if (running->pe == 0) print_introduction(running->environment);
  if (running->environment.debug) {
    fmt::print(stderr, "symfuse: PE {} of {}: thread level {}, {} bytes of symmetric globals, {} PEs mapped\n",
               running->pe, running->pes, level, running->global_bytes, running->teams[SHMEM_TEAM_SHARED].pes.size());
  }
} catch (const std::exception& error) {
  end_with(routine, error);
}

int known(const char* routine, int number) {
  return number >= 0 ? number : enter(routine, [&](Library& /*library*/) { return number; });
}

}  // namespace

Library* running = nullptr;

// The split in `teams` is also the barrier after which every PE's globals are in place.
Library::Library(const Environment& asked, int level)
    : environment(asked),
      thread_level(level),
      world(init()),
      threads_anywhere(anywhere(world, level == SHMEM_THREAD_MULTIPLE)),
      global_bytes(share_globals(world, port, memory, had_threads)),
      teams(world, first_mapped(controls)) {}

void refuse_outside_job() { throw Error(ErrorCode::kClosed, why_not_running); }

}  // namespace symfuse::openshmem

using namespace symfuse::openshmem;

SYMFUSE_IMPLEMENT(void, shmem_init, ()) { start(__func__, SHMEM_THREAD_SERIALIZED); }

SYMFUSE_IMPLEMENT(void, start_pes, (int /*npes*/)) {
  if (running == nullptr) start(__func__, SHMEM_THREAD_SERIALIZED);
}

SYMFUSE_IMPLEMENT(int, shmem_init_thread, (int requested, int* provided)) {
  start(__func__, requested);
  if (provided != nullptr) *provided = running->thread_level;
  return 0;
}

SYMFUSE_IMPLEMENT(void, shmem_finalize, ()) {
  if (is_ending()) return;
  if (running == nullptr && identity.pe >= 0) return;
  enter(__func__, [](Library& library) { --starts > 0 ? library.world.barrier() : finalize(library); });
}

SYMFUSE_IMPLEMENT(void, shmem_global_exit, (int status)) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the program has asked for it.
  if (running == nullptr) std::exit(status);
  exit_globally(running->world, status);
}

SYMFUSE_IMPLEMENT(int, shmem_my_pe, ()) { return known(__func__, identity.pe); }
SYMFUSE_IMPLEMENT(int, shmem_n_pes, ()) { return known(__func__, identity.pes); }
SYMFUSE_IMPLEMENT(int, _my_pe, ()) { return known(__func__, identity.pe); }
SYMFUSE_IMPLEMENT(int, _num_pes, ()) { return known(__func__, identity.pes); }

SYMFUSE_IMPLEMENT(void, shmem_query_thread, (int* provided)) {
  enter(__func__, [&](Library& library) { output(provided, "provided") = library.thread_level; });
}

SYMFUSE_IMPLEMENT(int, shmem_pe_accessible, (int pe)) {
  return enter(__func__, [&](Library& library) { return pe >= 0 && pe < library.pes; });
}

SYMFUSE_IMPLEMENT(void, shmem_info_get_version, (int* major_version, int* minor_version)) {
  *major_version = SHMEM_MAJOR_VERSION;
  *minor_version = SHMEM_MINOR_VERSION;
}

SYMFUSE_IMPLEMENT(void, shmem_info_get_name, (char* name)) {
  std::memcpy(name, SHMEM_VENDOR_STRING, sizeof SHMEM_VENDOR_STRING);
}

SYMFUSE_IMPLEMENT(void, shmem_pcontrol, (int /*level*/, ...)) {}
SYMFUSE_IMPLEMENT(void, shmem_clear_cache_inv, ()) {}
SYMFUSE_IMPLEMENT(void, shmem_set_cache_inv, ()) {}
SYMFUSE_IMPLEMENT(void, shmem_udcflush, ()) {}
SYMFUSE_IMPLEMENT(void, shmem_clear_cache_line_inv, (void* /*dest*/)) {}
SYMFUSE_IMPLEMENT(void, shmem_set_cache_line_inv, (void* /*dest*/)) {}
SYMFUSE_IMPLEMENT(void, shmem_udcflush_line, (void* /*dest*/)) {}
