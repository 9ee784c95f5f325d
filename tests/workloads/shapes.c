// shapes SHAPE [MILLISECONDS]: spins in a place that is hard to unwind from, or hard to name.
#include "common.h"
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

static long long ms;
static long deepest;

static inline long stack_pointer(void) {
  long value;
#ifdef __aarch64__
  __asm__ volatile("mov %0, sp" : "=r"(value));
#elif defined __i386__
  __asm__ volatile("mov %%esp, %0" : "=r"(value));
#else
  __asm__ volatile("mov %%rsp, %0" : "=r"(value));
#endif
  return value;
}

FRAME static void plain(void) {
  spin(ms);
  NOT_A_TAIL_CALL();
}

FRAME static void descend(int depth, size_t bytes) { // NOLINT(misc-no-recursion): a deep stack is the point
  volatile char room[bytes];
  room[0] = 0;
  deepest = stack_pointer();
  if (depth)
    descend(depth - 1, bytes);
  else
    plain();
  room[bytes - 1] = room[0];
}

FRAME static void handler(int number) {
  (void)number;
  plain(); // NOLINT(bugprone-signal-handler): only `raise` delivers it
  NOT_A_TAIL_CALL();
}

FRAME static void *worker(void *unused) {
  plain();
  return unused;
}

FRAME static void read_clock(void) {
  for (long long end = now_ns(CLOCK_MONOTONIC) + ms * 1000000; now_ns(CLOCK_MONOTONIC) < end;)
    NOT_A_TAIL_CALL();
}

FRAME static void read_zeros(void) {
  static char buffer[16 << 20];
  int zeros = open("/dev/zero", O_RDONLY);
  for (long long end = now_ns(CLOCK_MONOTONIC) + ms * 1000000; now_ns(CLOCK_MONOTONIC) < end;)
    if (read(zeros, buffer, sizeof buffer) < 0)
      exit(1);
}

FRAME static void *deep_worker(void *unused) {
  descend(1000, 176);
  printf("stack_bytes %ld\n", stack_pointer() - deepest);
  return unused;
}

int main(int argc, char **argv) {
  ms = argument(argc, argv, 2, 1000);
  pthread_t thread;
  if (IS("deep")) {
    deep_worker(NULL);
  } else if (IS("huge")) {
    descend(100, 8192);
  } else if (IS("vast-frame")) {
    descend(0, 1 << 20);
  } else if (IS("signal")) {
    signal(SIGUSR1, handler);
    raise(SIGUSR1);
  } else if (IS("thread") || IS("deep-thread")) {
    pthread_create(&thread, NULL, IS("thread") ? worker : deep_worker, NULL);
    pthread_join(thread, NULL);
  } else if (IS("vdso")) {
    read_clock();
  } else if (IS("kernel")) {
    read_zeros();
  } else {
    if (IS("hostile"))
      prctl(PR_SET_NAME, "\x1b[2J\xff\n<b>;\")");
    plain();
  }
  print_cpu_time();
  return 0;
}
