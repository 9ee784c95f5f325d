// together THREADS MILLISECONDS [return|exit]: threads that each work for a moment, wait, and then all end at once: by
// returning, or with their process.
#include "common.h"
#include <pthread.h>
#include <unistd.h>

static pthread_barrier_t end;
static long long start_ns, waited_ns;

FRAME static void *member(void *unused) {
  for (int turn = 0; turn < 300000; turn++)
    __asm__ volatile("");
  __sync_fetch_and_sub(&waited_ns, now_ns(CLOCK_MONOTONIC) - start_ns);
  pthread_barrier_wait(&end);
  return unused;
}

int main(int argc, char **argv) {
  long long count = argument(argc, argv, 1, 1);
  pthread_attr_t small;
  pthread_t *threads = calloc(count, sizeof(*threads));
  start_ns = now_ns(CLOCK_MONOTONIC);
  if (pthread_attr_init(&small) || pthread_attr_setstacksize(&small, 64 << 10) ||
      pthread_barrier_init(&end, NULL, count + 1))
    abort();
  for (long long nth = 0; nth < count; nth++)
    if (pthread_create(&threads[nth], &small, member, NULL))
      abort();
  usleep(argument(argc, argv, 2, 1000) * 1000);
  printf("waited_ns %lld\n", waited_ns + count * (now_ns(CLOCK_MONOTONIC) - start_ns));
  if (argc < 4 || strcmp(argv[3], "exit") != 0) {
    pthread_barrier_wait(&end);
    for (long long nth = 0; nth < count; nth++)
      pthread_join(threads[nth], NULL);
  }
  free(threads);
  print_cpu_time();
  return 0;
}
