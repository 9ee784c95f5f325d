// crowd THREADS: that many threads, each of which has its own name and works for a moment every 5 to 15 s.
#include "common.h"
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

FRAME static void *member(void *unused) {
  char name[16];
  if (snprintf(name, sizeof(name), "worker-%d", gettid()) < 0 || pthread_setname_np(pthread_self(), name))
    abort();
  for (unsigned seed = gettid();;) {
    usleep(5000000 + rand_r(&seed) % 10000000);
    for (int turn = 0; turn < 100000; turn++)
      __asm__ volatile("");
  }
  return unused;
}

int main(int argc, char **argv) {
  pthread_attr_t small;
  pthread_t thread;
  if (pthread_attr_init(&small) || pthread_attr_setstacksize(&small, 128 << 10))
    return 1;
  for (long long count = argument(argc, argv, 1, 1); count > 1; count--)
    if (pthread_create(&thread, &small, member, NULL))
      return 1;
  member(NULL);
}
