#include "chapters.h"

/// Its first and last bytes can be written from the left.
static void check_symmetric(char* block, size_t bytes) {
  CHECK(block != NULL && (uintptr_t)block % _Alignof(max_align_t) == 0);
  shmem_char_p(block, (char)me, right);
  shmem_char_p(block + bytes - 1, (char)me, right);
  shmem_barrier_all();
  CHECK(block[0] == left && block[bytes - 1] == left);
}

static void nothing_is_null_and_no_barrier(void) {
  if (me != 0) return;
  CHECK(shmem_malloc(0) == NULL && shmem_calloc(0, 8) == NULL && shmem_calloc(8, 0) == NULL);
  CHECK(shmem_align(64, 0) == NULL && shmem_realloc(NULL, 0) == NULL && shmem_malloc_with_hints(0, 0) == NULL);
  shmem_free(NULL);
}

static void too_much_is_null(void) {
  char* kept = shmem_malloc(1);
  *kept = 5;
  CHECK(shmem_malloc((size_t)1 << 50) == NULL && shmem_malloc(SIZE_MAX) == NULL);
  CHECK(shmem_calloc((size_t)1 << 40, (size_t)1 << 40) == NULL && shmem_align(24, 8) == NULL);
  CHECK(shmem_realloc(kept, (size_t)1 << 50) == NULL && *kept == 5);
  CHECK(shmem_realloc(kept, 0) == NULL);
}

static void any_hint_and_alignment_will_do(void) {
  const long hints[] = {0, SHMEM_MALLOC_ATOMICS_REMOTE | SHMEM_MALLOC_SIGNAL_REMOTE, 1L << 40, -1};
  for (size_t i = 0; i < COUNT(hints); ++i) {
    char* block = shmem_malloc_with_hints(100, hints[i]);
    check_symmetric(block, 100);
    shmem_free(block);
  }
  char* spacer = shmalloc(1);
  for (size_t alignment = 8; alignment <= 1 << 28; alignment *= 32) {
    char* block = alignment == 8 ? shmemalign(alignment, 5000) : shmem_align(alignment, 5000);
    CHECK((uintptr_t)block % alignment == 0);
    check_symmetric(block, 5000);
    shmem_free(block);
  }
  shfree(shrealloc(spacer, 2));
}

static void unequal_sizes_get_the_largest(void) {
  char* block = shmem_malloc(1000 * (size_t)(me + 1));
  char* next = shmem_malloc(1);
  check_symmetric(block, 1000 * (size_t)pes);
  check_symmetric(next, 1);
  shmem_free(block);
  shmem_free(next);
}

static int is_filled(const char* block, size_t bytes, char value) {
  return bytes == 0 || (block[0] == value && memcmp(block, block + 1, bytes - 1) == 0);
}

/// Blocks keep their contents, and so never overlap, through any mix of calls.
static void random_calls_keep_blocks_apart(void) {
  enum { kSlots = 12 };
  char* blocks[kSlots] = {0};
  size_t sizes[kSlots] = {0};
  for (int step = 0; step < 80; ++step) {
    const unsigned slot = next_random() % kSlots;
    const size_t most = (size_t)1 << next_random() % 22;
    const size_t size = 1 + next_random() % most;
    const char mark = (char)(slot + 1);
    CHECK(is_filled(blocks[slot], sizes[slot], mark));
    if (next_random() % 2 == 0) {
      blocks[slot] = shmem_realloc(blocks[slot], size);
      CHECK(is_filled(blocks[slot], size < sizes[slot] ? size : sizes[slot], mark));
    } else {
      shmem_free(blocks[slot]);
      blocks[slot] = shmem_calloc(size, 1);
      CHECK(is_filled(blocks[slot], size, 0));
    }
    shmem_barrier_all();
    check_symmetric(blocks[slot], sizes[slot] = size);
    memset(blocks[slot], mark, size);
  }
  for (int slot = 0; slot < kSlots; ++slot) {
    CHECK(is_filled(blocks[slot], sizes[slot], (char)(slot + 1)));
    shmem_free(blocks[slot]);
  }
}

static void pointers_reach_the_shared_team(int* word) {
  *word = 100 + me;
  shmem_barrier_all();
  CHECK(shmem_ptr(word, me) == word && shmem_ptr(word, pes) == NULL && !shmem_addr_accessible(word, -1));
  for (int pe = 0; pe < pes; ++pe) {
    const int* theirs = shmem_ptr(word, pe);
    CHECK(shmem_addr_accessible(word, pe));
    CHECK((theirs != NULL) == (shmem_team_translate_pe(SHMEM_TEAM_WORLD, pe, SHMEM_TEAM_SHARED) >= 0));
    CHECK(theirs == NULL || *theirs == 100 + pe);
  }
  const char* expected = getenv("EXPECTED_SHARED_PES");
  CHECK(shmem_team_n_pes(SHMEM_TEAM_SHARED) == (expected != NULL ? strtol(expected, NULL, 10) : pes));
}

void test_memory(void) {
  nothing_is_null_and_no_barrier();
  too_much_is_null();
  any_hint_and_alignment_will_do();
  unequal_sizes_get_the_largest();
  random_calls_keep_blocks_apart();

  static int global;
  int on_stack = 0;
  int* on_heap = shmem_malloc(sizeof *on_heap);
  pointers_reach_the_shared_team(&global);
  pointers_reach_the_shared_team(on_heap);
  CHECK(!shmem_addr_accessible(&on_stack, me) && shmem_ptr(&on_stack, me) == NULL && shmem_ptr(NULL, me) == NULL);
  shmem_free(on_heap);
}
