#include <complex.h>

#include "chapters.h"

static long sync_array[SHMEM_SYNC_SIZE];

#define SET start, log_stride, size, sync_array

#define COPIES(T, bits)                                                     \
  static void copies_##bits(int start, int log_stride, int size) {          \
    static T source[2 * kMostPes], dest[3 * kMostPes];                      \
    const int rank = (me - start) >> log_stride;                            \
    const int last = start + ((size - 1) << log_stride);                    \
    for (int i = 0; i < 2 * kMostPes; ++i) source[i] = 100 * me + i;        \
    dest[1] = -1;                                                           \
    shmem_broadcast##bits(dest, source, 2, size - 1, SET);                  \
    CHECK(dest[1] == (me == last ? -1 : 100 * last + 1));                   \
    shmem_collect##bits(dest, source, me == last ? 2 : 1, SET);             \
    CHECK(dest[0] == 100L * start && dest[size] == 100 * last + 1);         \
    shmem_fcollect##bits(dest, source, 2, SET);                             \
    CHECK(dest[1] == 100 * start + 1 && dest[2 * size - 2] == 100L * last); \
    shmem_alltoall##bits(dest, source, 2, SET);                             \
    CHECK(dest[2 * size - 1] == 100 * last + 2 * rank + 1);                 \
    shmem_alltoalls##bits(dest, source, 3, 2, 1, SET);                      \
    CHECK(dest[3 * size - 3] == 100 * last + 2 * rank);                     \
    shmem_broadcast##bits(NULL, NULL, 0, 0, SET);                           \
    shmem_collect##bits(NULL, NULL, 0, SET);                                \
  }
COPIES(int32_t, 32)
COPIES(int64_t, 64)

#define TO_ALL(T, routine, term, expression)                               \
  {                                                                        \
    static T source, dest, work[SHMEM_REDUCE_MIN_WRKDATA_SIZE];            \
    int pe = me;                                                           \
    source = (T)(term);                                                    \
    routine(&dest, &source, 1, start, log_stride, size, work, sync_array); \
    pe = start;                                                            \
    T a = (T)(term);                                                       \
    for (int rank = 1; rank < size; ++rank) {                              \
      pe += 1 << log_stride;                                               \
      const T b = (T)(term);                                               \
      a = (T)(expression);                                                 \
    }                                                                      \
    CHECK(dest == a);                                                      \
  }

static void reductions(int start, int log_stride, int size) {
  TO_ALL(short, shmem_short_and_to_all, ~(1 << pe), a& b)
  TO_ALL(int, shmem_int_or_to_all, 3 << pe, a | b)
  TO_ALL(long long, shmem_longlong_xor_to_all, 3 << pe, a ^ b)
  TO_ALL(float, shmem_float_max_to_all, pe - 3, a > b ? a : b)
  TO_ALL(long double, shmem_longdouble_min_to_all, 3 - pe, a < b ? a : b)
  TO_ALL(long, shmem_long_sum_to_all, pe, a + b)
  TO_ALL(double _Complex, shmem_complexd_prod_to_all, pe + I, a * b)
  shmem_double_sum_to_all(NULL, NULL, 0, start, log_stride, size, NULL, sync_array);
}

static void check_set(int start, int log_stride, int size) {
  static int token;
  const int rank = (me - start) >> log_stride;
  if (rank < 0 || rank >= size || start + (rank << log_stride) != me) return;
  shmem_int_p(&token, 100 * size + rank, start + ((rank + 1) % size << log_stride));
  shmem_barrier(SET);
  CHECK(token == 100 * size + (rank + size - 1) % size);
  copies_32(start, log_stride, size);
  copies_64(start, log_stride, size);
  reductions(start, log_stride, size);
  shmem_sync(start, log_stride, size, sync_array);
}

void test_active_sets(void) {
  for (int i = 0; i < SHMEM_SYNC_SIZE; ++i) sync_array[i] = SHMEM_SYNC_VALUE;
  // All; the even and the odd at once; all but the first; and each alone.
  const int sets[][3] = {{0, 0, pes}, {me % 2, 1, (pes - me % 2 + 1) / 2}, {1, 0, pes - 1}, {me, 3, 1}};
  for (size_t set = 0; set < COUNT(sets); ++set) {
    shmem_barrier_all();
    check_set(sets[set][0], sets[set][1], sets[set][2]);
    for (int i = 0; i < SHMEM_SYNC_SIZE; ++i) CHECK(sync_array[i] == SHMEM_SYNC_VALUE);
  }
}
