#include <mpp/shmem.h>
#include <mpp/shmemx.h>
#include <pshmem.h>

#include "chapters.h"

static int counted_quiets;

/// What a profiler does.
void shmem_quiet(void) {
  __atomic_fetch_add(&counted_quiets, 1, __ATOMIC_RELAXED);
  pshmem_quiet();
}

static void a_profiler_sees_only_the_programs_calls(void) {
  static long lock;
  const int before = counted_quiets;
  shmem_pcontrol(3, "ignored");
  shmem_quiet();
  shmem_set_lock(&lock);
  shmem_clear_lock(&lock);
  shmem_barrier_all();
  CHECK(counted_quiets == before + 1);
}

void test_setup(void) {
  int major = 0;
  int minor = 0;
  shmem_info_get_version(&major, &minor);
  CHECK(major == 1 && minor == 5 && major == SHMEM_MAJOR_VERSION && minor == _SHMEM_MINOR_VERSION);
  char name[SHMEM_MAX_NAME_LEN];
  shmem_info_get_name(name);
  CHECK(strcmp(name, SHMEM_VENDOR_STRING) == 0);

  const char* const pe_given = getenv("SYMFUSE_PE");
  const char* const pes_given = getenv("SYMFUSE_PES");
  CHECK(pe_given != NULL && me == strtol(pe_given, NULL, 10));
  CHECK(pes_given != NULL && pes == strtol(pes_given, NULL, 10));
  CHECK(_my_pe() == me && _num_pes() == pes);
  CHECK(shmem_pe_accessible(0) && shmem_pe_accessible(pes - 1) && !shmem_pe_accessible(pes) &&
        !shmem_pe_accessible(-1));

  shmem_init();  // As a library that the program uses may.
  shmem_finalize();
  int level = -1;
  shmem_query_thread(&level);
  CHECK(level == SHMEM_THREAD_MULTIPLE);
  a_profiler_sees_only_the_programs_calls();
}
