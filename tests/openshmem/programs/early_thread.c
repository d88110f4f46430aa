// A thread counts in a global variable throughout shmem_init. With an argument, the program then writes to a constant.

#include <pthread.h>
#include <shmem.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static atomic_long counted = 1;
static atomic_int stop;
static char slow_to_move[32 << 20];
static const char constant = 1;

static void* count(void* on_stack) {
  for (; !stop; ++*(long*)on_stack) ++counted;
  return NULL;
}

static void on_fault(int number) { _exit(number); }
static void ignore(int number) { (void)number; }

int main(int argc, char** argv) {
  if (argc > 1 && strcmp(argv[1], "handled") == 0) signal(SIGSEGV, on_fault);
  if (argc > 1 && strcmp(argv[1], "once") == 0)
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESETHAND}, NULL);
  long expected = 1;
  pthread_t thread;
  pthread_create(&thread, NULL, count, &expected);
  shmem_init();
  stop = 1;
  pthread_join(thread, NULL);
  if (argc > 1) *(volatile char*)&constant = 0;
  printf("%ld lost\n", expected - counted + shmem_char_g(slow_to_move, 0));
  shmem_finalize();
  return 0;
}
