#include "chapters.h"

#define TYPED(T, N)                                                                                          \
  static void typed_##N(void) {                                                                              \
    static T source[2 * kMostPes], dest[3 * kMostPes + 1];                                                   \
    for (int pe = 0; pe < pes; ++pe) source[2L * pe] = source[2 * pe + 1] = (T)(me + 8 * pe + 1);            \
    CHECK(shmem_##N##_broadcast(SHMEM_TEAM_WORLD, dest, source, 2, pes - 1) == 0 && dest[1] == (T)pes &&     \
          dest[2] == 0);                                                                                     \
    CHECK(shmem_collect(SHMEM_TEAM_WORLD, dest, source, 1) == 0 && dest[0] == 1 && dest[pes - 1] == (T)pes); \
    CHECK(shmem_fcollect(SHMEM_TEAM_WORLD, dest, source, 2) == 0 && dest[2 * pes - 1] == (T)pes);            \
    CHECK(shmem_alltoall(SHMEM_TEAM_WORLD, dest, source, 2) == 0 && dest[2 * pes - 1] == (T)(pes + 8 * me)); \
    CHECK(shmem_alltoalls(SHMEM_TEAM_WORLD, dest + 1, source, 3, 2, 1) == 0 &&                               \
          dest[3 * pes - 2] == (T)(pes + 8 * me));                                                           \
  }
RMA_TYPES(TYPED)

enum { kMostEach = 12000, kBytes = 3 * kMostPes * kMostEach, kUntouched = 127 };

static char byte_of(int rank, size_t index) { return (char)((index * 7 + index / 251 + (size_t)rank * 31) % 127); }

/// Each collective on `count` bytes, back to back, against its definition.
static void check_bytes(shmem_team_t team, char* dest, char* source, size_t count) {
  const int size = shmem_team_n_pes(team);
  const int rank = shmem_team_my_pe(team);
  const int root = (int)(count % size);
  const size_t all = size * count;
  for (size_t i = 0; i < 2 * all; ++i) source[i] = byte_of(rank, i);
  memset(dest, kUntouched, 3 * all + 1);

  shmem_alltoallsmem(team, dest, source, 3, 2, count);
  for (size_t i = 0; i < all; ++i) {
    CHECK(dest[3 * i] == byte_of((int)(i / count), 2 * (rank * count + i % count)) && dest[3 * i + 1] == kUntouched);
  }
  memset(dest, kUntouched, all + 1);
  shmem_broadcastmem(team, dest, source, count, root);
  for (size_t i = 0; i <= count; ++i) CHECK(dest[i] == (i < count ? byte_of(root, i) : kUntouched));
  shmem_fcollectmem(team, dest, source, count);
  for (size_t i = 0; i < all; ++i) CHECK(dest[i] == byte_of((int)(i / count), i % count));
  shmem_alltoallmem(team, dest, source, count);
  for (size_t i = 0; i < all; ++i) CHECK(dest[i] == byte_of((int)(i / count), rank * count + i % count));
  CHECK(dest[all] == kUntouched);
  shmem_collectmem(team, dest, rank == 0 ? NULL : source, count * rank / size);
  for (int from = 0; from < size; ++from) {
    for (size_t i = 0; i < count * from / size; ++i) CHECK(*dest++ == byte_of(from, i));
  }
  shmem_broadcastmem(team, source, source, count, root);
  for (size_t i = 0; i < count; ++i) CHECK(source[i] == byte_of(root, i));
}

static void nothing_needs_no_arrays(void) {
  CHECK(shmem_int_broadcast(SHMEM_TEAM_WORLD, NULL, NULL, 0, 0) == 0);
  CHECK(shmem_int_collect(SHMEM_TEAM_WORLD, NULL, NULL, 0) == 0);
  CHECK(shmem_int_fcollect(SHMEM_TEAM_WORLD, NULL, NULL, 0) == 0);
  CHECK(shmem_int_alltoall(SHMEM_TEAM_WORLD, NULL, NULL, 0) == 0);
  CHECK(shmem_int_alltoalls(SHMEM_TEAM_WORLD, NULL, NULL, 2, 2, 0) == 0);
}

static void constants_can_be_sources(void) {
  static const short table[] = {4, 5};
  static short copy[2];
  CHECK(shmem_broadcast(SHMEM_TEAM_WORLD, copy, table, 2, 0) == 0 && copy[1] == 5);
}

static void nobody_leaves_a_sync_early(void) {
  static int arrivals;
  for (int round = 1; round <= 9; ++round) {
    shmem_atomic_fetch_inc(&arrivals, 0);
    if (round % 3 == 0) shmem_sync_all();
    if (round % 3 == 1) CHECK(shmem_sync(SHMEM_TEAM_WORLD) == 0);
    if (round % 3 == 2) CHECK(shmem_team_sync(SHMEM_TEAM_WORLD) == 0);
    CHECK(shmem_atomic_fetch(&arrivals, 0) >= round * pes);
  }
}

void test_collectives(void) {
#define RUN(T, N) typed_##N();
  RMA_TYPES(RUN)

  static char global[kBytes + 1];
  char* heap = shmem_malloc(kBytes + 1);
  shmem_team_t alternate = SHMEM_TEAM_INVALID;
  shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -2, (pes + 1) / 2, NULL, 0, &alternate);
  const size_t counts[] = {1, 301, kMostEach};
  for (size_t i = 0; i < COUNT(counts); ++i) {
    check_bytes(SHMEM_TEAM_WORLD, heap, global, counts[i]);
    if (alternate != SHMEM_TEAM_INVALID) check_bytes(alternate, global, heap, counts[i]);
  }
  shmem_team_destroy(alternate);
  shmem_free(heap);
  nothing_needs_no_arrays();
  constants_can_be_sources();
  nobody_leaves_a_sync_early();
}
