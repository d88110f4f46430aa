#include <time.h>

#include "chapters.h"

static const int comparisons[] = {SHMEM_CMP_EQ, SHMEM_CMP_NE, SHMEM_CMP_GT, SHMEM_CMP_GE, SHMEM_CMP_LT, SHMEM_CMP_LE};
#define COMPARE(a, i, b) (const int[]){(a) == (b), (a) != (b), (a) > (b), (a) >= (b), (a) < (b), (a) <= (b)}[i]

enum { kCount = 4 };

/// Which elements are in the set and hold, as bits.
struct Truth {
  unsigned included, holding;
};

static void check_any(struct Truth truth, size_t index) {
  CHECK(truth.holding == 0 ? index == SIZE_MAX : index < kCount && (truth.holding >> index & 1));
}

static void check_some(struct Truth truth, size_t found, const size_t* indices) {
  unsigned seen = 0;
  for (size_t i = 0; i < found; ++i) seen += 1U << indices[i];
  CHECK(seen == truth.holding);
}

#define CHECK_FORMS(N, form, operand, truth)                                                                   \
  CHECK(shmem_##N##_test_all##form(ivars, kCount, status, cmp, operand) == (truth.holding == truth.included)); \
  check_any(truth, shmem_test_any##form(ivars, kCount, status, cmp, operand));                                 \
  check_some(truth, shmem_test_some##form(ivars, kCount, indices, status, cmp, operand), indices);             \
  if (truth.holding == truth.included) shmem_wait_until_all##form(ivars, kCount, status, cmp, operand);        \
  if (truth.holding != 0 || truth.included == 0) {                                                             \
    check_any(truth, shmem_##N##_wait_until_any##form(ivars, kCount, status, cmp, operand));                   \
    check_some(truth, shmem_wait_until_some##form(ivars, kCount, indices, status, cmp, operand), indices);     \
  }

// Random values, masks and comparisons against C's own operators. -1 is the least or, if unsigned, the greatest.
#define TYPED(T, N)                                                                  \
  static void typed_##N(void) {                                                      \
    static T ivars[kCount];                                                          \
    const T choices[] = {(T)-1, 0, (T)((T)1 << (8 * sizeof(T) - 2))};                \
    T values[kCount];                                                                \
    int mask[kCount];                                                                \
    size_t indices[kCount];                                                          \
    const int* status = next_random() % 4 ? mask : NULL;                             \
    const unsigned which = next_random() % 6;                                        \
    const int cmp = comparisons[which];                                              \
    struct Truth one = {0, 0}, each = {0, 0};                                        \
    for (int i = 0; i < kCount; ++i) {                                               \
      ivars[i] = choices[next_random() % 3];                                         \
      values[i] = choices[next_random() % 3];                                        \
      mask[i] = (int)(next_random() % 2) * 7;                                        \
      if (status != NULL && mask[i] != 0) continue;                                  \
      one.included = each.included |= 1U << i;                                       \
      one.holding |= (unsigned)COMPARE(ivars[i], which, values[0]) << i;             \
      each.holding |= (unsigned)COMPARE(ivars[i], which, values[i]) << i;            \
    }                                                                                \
    CHECK(shmem_test(ivars, cmp, values[0]) == COMPARE(ivars[0], which, values[0])); \
    CHECK_FORMS(N, , values[0], one)                                                 \
    CHECK_FORMS(N, _vector, values, each)                                            \
  }
WAIT_TYPES(TYPED)

static void an_empty_set_returns_at_once(void) {
  shmem_int_wait_until_all(NULL, 0, NULL, SHMEM_CMP_EQ, 1);
  CHECK(shmem_int_wait_until_any_vector(NULL, 0, NULL, SHMEM_CMP_EQ, NULL) == SIZE_MAX);
  CHECK(shmem_int_wait_until_some(NULL, 0, NULL, NULL, SHMEM_CMP_EQ, 1) == 0);
  CHECK(shmem_int_test_all(NULL, 0, NULL, SHMEM_CMP_EQ, 1) == 1);
}

static void any_returns_every_index_in_the_end(void) {
  static int zeros[kCount];
  unsigned seen = 0;
  for (int i = 0; i < 200; ++i) seen |= 1U << shmem_wait_until_any(zeros, kCount, NULL, SHMEM_CMP_EQ, 0);
  CHECK(seen == (1U << kCount) - 1);
}

static void sleepers_see_late_updates(void) {
  static long flags[4][kMostPes];
  static short small;
  if (me == pes - 1) nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
  for (int pe = 0; pe < pes; ++pe) {
    for (int row = 0; row < 4; ++row) (row % 2 ? shmem_long_p : shmem_long_atomic_set)(&flags[row][me], 1, pe);
  }
  shmem_short_p(&small, -5, right);
  shmem_wait_until_all(flags[0], pes, NULL, SHMEM_CMP_EQ, 1);
  int done[kMostPes] = {0};
  for (int i = 0; i < pes; ++i) done[shmem_wait_until_any(flags[1], pes, done, SHMEM_CMP_NE, 0)] = 1;
  // NOLINTNEXTLINE(readability-redundant-parentheses): the function, not the macro.
  (shmem_wait_until)(&flags[2][pes - 1], SHMEM_CMP_GT, 0);
  // NOLINTNEXTLINE(readability-redundant-parentheses): the function, not the macro.
  (shmem_wait)(&flags[3][pes - 1], 0);
  shmem_short_wait(&small, 0);
  for (int pe = 0; pe < pes; ++pe) CHECK(flags[0][pe] == 1 && flags[1][pe] == 1 && done[pe]);
  CHECK(flags[2][pes - 1] == 1 && flags[3][pes - 1] == 1 && small == -5);
}

void test_waits(void) {
#define RUN(T, N) \
  for (int trial = 0; trial < 100; ++trial) typed_##N();
  WAIT_TYPES(RUN)
  an_empty_set_returns_at_once();
  any_returns_every_index_in_the_end();
  sleepers_see_late_updates();
}
