// Prints how many more mappings a PE has after 300 barriers and sums than after 20, each with a pSync of its own.

#include <shmem.h>
#include <stdio.h>

enum { kEarly = 20, kSyncs = 300 };

static long syncs[kSyncs][SHMEM_SYNC_SIZE];
static long work[SHMEM_REDUCE_MIN_WRKDATA_SIZE];
static long term, sum;

static int count_mappings(void) {
  FILE* maps = fopen("/proc/self/maps", "r");
  int lines = 0;
  for (int letter = 0; maps != NULL && (letter = fgetc(maps)) != EOF;) lines += letter == '\n';
  if (maps != NULL) fclose(maps);
  return lines;
}

int main(void) {
  int provided = 0;
  shmem_init_thread(SHMEM_THREAD_MULTIPLE, &provided);
  const int pes = shmem_n_pes();
  int early = 0;
  for (int i = 0; i < kSyncs; ++i) {
    if (i == kEarly) early = count_mappings();
    shmem_barrier(0, 0, pes, syncs[i]);
    term = i;
    shmem_long_sum_to_all(&sum, &term, 1, 0, 0, pes, work, syncs[kSyncs - 1 - i]);
    if (sum != (long)i * pes) shmem_global_exit(1);
  }
  printf("%d\n", count_mappings() - early);
  shmem_finalize();
  return 0;
}
