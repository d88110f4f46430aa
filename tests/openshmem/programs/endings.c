// Ends a job in the way that the argument names. The last PE is the one at fault, and the others wait for it.

#include <shmem.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static const char* scenario;
static long flag, lock, array[64], sync_array[SHMEM_SYNC_SIZE];
static const long constant = 1;

static int is(const char* name) { return strcmp(scenario, name) == 0; }

static void misuse(int me, int pes, long* block, shmem_team_t destroyed_team, shmem_ctx_t its_context) {
  long local = 0;
  if (is("stack")) shmem_long_put(&local, &local, 1, 0);
  if (is("null")) shmem_long_atomic_inc(NULL, 0);
  if (is("null-source")) shmem_putmem(block, NULL, 1, 0);
  if (is("constant")) shmem_long_p((long*)&constant, 2, 0);
  if (is("too-long")) shmem_long_get(block, array, 1 << 30, 0);
  if (is("negative-length")) shmem_long_put_nbi(block, array, -1, 0);
  if (is("stride")) shmem_long_iput(array, array, 1 << 30, 1, 2, 0);
  if (is("pe")) shmem_long_g(&flag, pes);
  if (is("negative-pe")) shmem_ctx_long_atomic_fetch(SHMEM_CTX_DEFAULT, &flag, -1);
  if (is("unaligned")) shmem_long_atomic_add((long*)((char*)array + 4), 1, 0);
  if (is("wait-on-stack")) shmem_long_wait_until(&local, SHMEM_CMP_EQ, 1);
  if (is("comparison")) shmem_long_test(&flag, 77, 1);
  if (is("signal-op")) shmem_long_put_signal(block, array, 1, (uint64_t*)&flag, 1, 77, 0);
  if (is("free")) shmem_free(block + 1);
  if (is("unlock")) shmem_clear_lock(&lock);
  if (is("relock")) shmem_set_lock(&lock), shmem_set_lock(&lock);
  if (is("root")) shmem_long_broadcast(SHMEM_TEAM_WORLD, block, array, 1, pes);
  if (is("reduce-to-stack")) shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &local, array, 1);
  if (is("other-call")) shmem_long_sum_reduce(SHMEM_TEAM_WORLD, block, array, 1);
  if (is("invalid-team")) shmem_team_sync(SHMEM_TEAM_INVALID);
  if (is("destroyed-team")) shmem_team_my_pe(destroyed_team);
  if (is("destroyed-context")) shmem_ctx_long_p(its_context, &flag, 1, 0);
  if (is("destroy-world")) shmem_team_destroy(SHMEM_TEAM_WORLD);
  if (is("set-range")) shmem_barrier(me, 0, 2, sync_array);
  if (is("not-in-set")) shmem_barrier(0, 0, 1, sync_array);
}

static void leave(const char* how) {
  if (is("late")) nanosleep(&(struct timespec){4, 0}, NULL), shmem_long_p(&flag, 1, 0);
  if (is("kill")) raise(SIGKILL);
  if (is("exit")) exit((int)strtol(how, NULL, 10));  // NOLINT(concurrency-mt-unsafe): it is what is tested.
  if (is("global-exit")) shmem_global_exit((int)strtol(how, NULL, 10));
  if (is("stall")) pause();
}

static void await(const char* how) {
  if (strcmp(how, "barrier") == 0) shmem_barrier_all();
  if (strcmp(how, "flag") == 0) shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 1);
  if (strcmp(how, "set") == 0) shmem_barrier(0, 1, 2, sync_array);
  if (strcmp(how, "lock") == 0) shmem_set_lock(&lock);
  while (strcmp(how, "test") == 0 && !shmem_long_test(&flag, SHMEM_CMP_EQ, 1)) continue;
  if (strcmp(how, "elsewhere") == 0) pause();
}

/// The arguments: the scenario, how each of the other PEs waits (the last way serves the rest), and an exit status.
int main(int argc, char** argv) {
  scenario = argv[1];
  if (is("before-init")) shmem_barrier_all();
  if (is("my-pe-before-init")) shmem_my_pe();
  if (is("thread-level")) shmem_init_thread(77, &argc);
  atexit(shmem_finalize);
  shmem_init();
  const int me = shmem_my_pe();
  const int pes = shmem_n_pes();
  long* block = shmem_malloc(64);
  shmem_team_t team = SHMEM_TEAM_INVALID;
  shmem_ctx_t context = SHMEM_CTX_INVALID;
  shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &team);
  shmem_team_create_ctx(team, 0, &context);
  shmem_team_destroy(team);
  if (me == pes - 1 && is("kill")) shmem_set_lock(&lock);
  printf("PE %d began\n", me);  // It stays in the buffer of a pipe.
  shmem_barrier_all();

  if (is("other-block")) shmem_free((long*[]){block, shmem_malloc(8)}[me == 0]);
  if (me == pes - 1) {
    misuse(me, pes, block, team, context);
    leave(argv[argc - 1]);
  } else {
    await(argv[2 + me < argc - 1 ? 2 + me : argc - 2]);
  }
  if (is("fork")) {
    if (fork() == 0) shmem_quiet();
    wait(NULL);
  }
  shmem_finalize();
  if (is("after-finalize")) shmem_quiet();
  printf("PE %d ended\n", me);
  return 0;
}
