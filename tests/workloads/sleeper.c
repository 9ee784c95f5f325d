// sleeper [COUNT [MICROSECONDS]]: a second thread sleeps again and again, while the first waits for it.
#include "common.h"
#include <pthread.h>

static long long count, micros;

FRAME static void nap(void) {
  struct timespec length = {.tv_sec = micros / 1000000, .tv_nsec = micros % 1000000 * 1000};
  nanosleep(&length, NULL);
}

// The current thread's time in run queues.
static long long queued_ns(void) {
  char text[64];
  FILE *file = fopen("/proc/thread-self/schedstat", "r");
  if (!file || !fgets(text, sizeof text, file) || fclose(file))
    abort();
  return strtoll(text + strcspn(text, " "), NULL, 10);
}

FRAME static void *napper(void *unused) {
  pthread_setname_np(pthread_self(), "napper");
  long long queued = queued_ns(), start = now_ns(CLOCK_MONOTONIC) - now_ns(CLOCK_THREAD_CPUTIME_ID);
  for (long long i = 0; i < count; i++)
    nap();
  long long off_cpu = now_ns(CLOCK_MONOTONIC) - now_ns(CLOCK_THREAD_CPUTIME_ID) - start;
  printf("off_cpu_ns %lld\nblocked_ns %lld\n", off_cpu, off_cpu - (queued_ns() - queued));
  return unused;
}

int main(int argc, char **argv) {
  count = argument(argc, argv, 1, 100);
  micros = argument(argc, argv, 2, 10000);
  pthread_t thread;
  return pthread_create(&thread, NULL, napper, NULL) || pthread_join(thread, NULL);
}
