// Functions to probe. It counts and times its own calls.
#include "common.h"
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <unistd.h>

static __thread long long calls;

FRAME long fib(long n) {
  calls++;
  if (n < 2)
    return n;
  long sum = fib(n - 1) + fib(n - 2);
  __asm__ volatile("" : "+r"(sum));
  return sum;
}

FRAME static void *fib_thread(void *n) {
  fib((long)n);
  printf("calls %lld\n", calls);
  return NULL;
}

// A probe's time for a call lies between what the call measures of itself, and what its caller does.
static long long inside_ns, outside_ns;

FRAME int dive(int depth) {
  long long start = now_ns(CLOCK_MONOTONIC);
  usleep(200);
  if (depth > 1) {
    long long before = now_ns(CLOCK_MONOTONIC);
    dive(depth - 1);
    outside_ns += now_ns(CLOCK_MONOTONIC) - before;
  }
  inside_ns += now_ns(CLOCK_MONOTONIC) - start;
  return depth;
}

// These two end in a jump: to a function of this file, and to another library's.
FRAME int hand_over(int depth) { return dive(depth + 1); }

FRAME int doze(int micros) { return usleep(micros); }

FRAME int look_up(const char *key, int weight) { return key && key[0] == 'a' ? weight : -1; }

FRAME static void often(void) {
  for (int i = 0; i < 60; i++)
    look_up(i % 2 ? "apple" : "avocado", i % 3);
  NOT_A_TAIL_CALL();
}

FRAME static void seldom(void) {
  for (int i = 0; i < 20; i++)
    look_up(i < 15 ? "\033[2Jpear" : NULL, -7);
  NOT_A_TAIL_CALL();
}

static jmp_buf way_back;

FRAME int give_up(int whether) {
  if (whether)
    longjmp(way_back, 1);
  return 0;
}

// Each is left open at a place of its own on the stack.
FRAME static void abandon(long calls_left) {
  if (!setjmp(way_back))
    give_up(1);
  if (calls_left > 1)
    abandon(calls_left - 1);
  NOT_A_TAIL_CALL();
}

FRAME static void write_all(long times) {
  int null = open("/dev/null", O_WRONLY);
  for (long i = 0; i < times; i++)
    if (write(null, "1234567", 7) + write(-1, "123", 3) != 6)
      exit(1);
}

int main(int argc, char **argv) {
  long size = argument(argc, argv, 2, 1);
  if (IS("fib")) {
    pthread_t other;
    pthread_create(&other, NULL, fib_thread, (void *)size);
    fib_thread((void *)size);
    pthread_join(other, NULL);
  } else if (IS("dive") || IS("hand_over")) {
    long long before = now_ns(CLOCK_MONOTONIC);
    (IS("dive") ? dive : hand_over)((int)size);
    printf("inside_ns %lld\noutside_ns %lld\n", inside_ns, outside_ns + now_ns(CLOCK_MONOTONIC) - before);
    doze(1000);
  } else if (IS("look_up")) {
    often();
    seldom();
  } else if (IS("spread")) {
    for (long i = 0; i < size; i++)
      look_up("a", (int)i);
  } else if (IS("linger")) {
    while (!doze(20000))
      ;
  } else if (IS("give_up")) {
    for (volatile int i = 0; i < 30; i++)
      if (!setjmp(way_back))
        give_up(i % 3 == 0);
  } else if (IS("crowd_out")) {
    abandon(size);
    fib(12);
  } else if (IS("write")) {
    write_all(size);
  }
  return 0;
}
