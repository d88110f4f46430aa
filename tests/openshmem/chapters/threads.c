#include <pthread.h>

#include "chapters.h"

enum { kThreads = 3, kRounds = 10 };

static struct Lane {
  shmem_team_t team;
  long sync_arrays[kRounds][SHMEM_SYNC_SIZE];  // More than get a team of their own.
  long work[SHMEM_REDUCE_MIN_WRKDATA_SIZE];
  long inbox, source, sum;
} lanes[kThreads];
static long lock, guarded, counted;

/// Everything at once on each thread: contexts, waits, one lock for all, and collectives of its own.
static void* work(void* argument) {
  struct Lane* lane = argument;
  const long index = lane - lanes;
  for (long round = 1; round <= kRounds; ++round) {
    shmem_ctx_t context = SHMEM_CTX_INVALID;
    CHECK(shmem_team_create_ctx(lane->team, SHMEM_CTX_PRIVATE, &context) == 0);
    shmem_atomic_inc(context, &counted, 0);
    shmem_p(context, &lane->inbox, round, right);
    shmem_ctx_destroy(context);
    shmem_wait_until(&lane->inbox, SHMEM_CMP_EQ, round);

    shmem_set_lock(&lock);
    shmem_p(&guarded, shmem_g(&guarded, 0) + 1, 0);
    shmem_clear_lock(&lock);

    lane->source = round + index;
    CHECK(shmem_sum_reduce(lane->team, &lane->sum, &lane->source, 1) == 0 && lane->sum == pes * (round + index));
    lane->source = me * index;
    shmem_long_max_to_all(&lane->sum, &lane->source, 1, 0, 0, pes, lane->work, lane->sync_arrays[round - 1]);
    CHECK(lane->sum == (pes - 1) * index);
  }
  return NULL;
}

void test_threads(void) {
  pthread_t threads[kThreads];
  for (int i = 0; i < kThreads; ++i) shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &lanes[i].team);
  for (int i = 0; i < kThreads; ++i) CHECK(pthread_create(&threads[i], NULL, work, &lanes[i]) == 0);
  for (size_t size = 1 << 20; size <= 1 << 23; size *= 2)
    shmem_free(shmem_malloc(size));  // The heap changes meanwhile.
  for (int i = 0; i < kThreads; ++i) pthread_join(threads[i], NULL);
  shmem_barrier_all();
  CHECK(me != 0 || (guarded == (long)pes * kThreads * kRounds && counted == guarded));
}
