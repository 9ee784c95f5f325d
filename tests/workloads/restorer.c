// restorer plain|rt MILLISECONDS: for i386. Spins in a signal's handler that returns to code without unwind data, as
// with musl.
#include "common.h"
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { HAS_RESTORER = 0x04000000 };

void restore(void), restore_rt(void);
__asm__(".text; nop; restore: pop %eax; mov $119, %eax; int $0x80; restore_rt: mov $173, %eax; int $0x80");

static long long ms;

FRAME static void handler(int number) {
  (void)number;
  spin(ms);
  NOT_A_TAIL_CALL();
}

int main(int argc, char **argv) {
  ms = argument(argc, argv, 2, 1000);
  struct {
    void (*handler)(int);
    long flags;
    void (*restorer)(void);
    long long mask;
  } action = {handler, HAS_RESTORER | (IS("rt") ? SA_SIGINFO : 0), IS("rt") ? restore_rt : restore, 0};
  syscall(SYS_rt_sigaction, SIGUSR1, &action, NULL, sizeof action.mask);
  raise(SIGUSR1);
  return 0;
}
