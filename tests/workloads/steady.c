// steady SECONDS: makes a fast call about each millisecond, while a second thread sleeps in calls of 1.5 s.
#include "common.h"
#include <pthread.h>
#include <sys/select.h>
#include <unistd.h>

static long long end_ns;

static void *sleep_long(void *unused) {
  long long calls = 0;
  for (; now_ns(CLOCK_MONOTONIC) < end_ns; calls++)
    select(0, NULL, NULL, NULL, &(struct timeval){.tv_sec = 1, .tv_usec = 500000});
  printf("long_calls %lld\n", calls);
  return unused;
}

int main(int argc, char **argv) {
  long long start = now_ns(CLOCK_MONOTONIC), calls = 0;
  end_ns = start + argument(argc, argv, 1, 1) * 1000000000;
  pthread_t thread;
  if (pthread_create(&thread, NULL, sleep_long, NULL))
    return 1;
  for (; now_ns(CLOCK_MONOTONIC) < end_ns; calls++) {
    getppid();
    usleep(1000);
  }
  pthread_join(thread, NULL);
  printf("fast_calls %lld\nwall_ns %lld\n", calls, 2 * (now_ns(CLOCK_MONOTONIC) - start));
  print_cpu_time();
  return 0;
}
