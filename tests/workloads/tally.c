// tally COUNT [MILLIONS]: touches COUNT new pages, calls getppid and writes the word at 0x10000000 as often, and then
// runs a loop of two instructions for MILLIONS of rounds.
#include "common.h"
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PAGE = 4096, WATCHED = 0x10000000 };

FRAME static void touch_pages(volatile char *memory, long long count) {
  for (long long page = 0; page < count; page++)
    memory[page * PAGE] = 1;
}

FRAME static void write_word(volatile long long *word, long long count) {
  for (long long i = 0; i < count; i++)
    *word = i;
}

int main(int argc, char **argv) {
  long long count = argument(argc, argv, 1, 1000);
  long long rounds = argument(argc, argv, 2, 0) * 1000000 + 1;
  size_t bytes = (count + 1) * PAGE;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a breakpoint needs its address before the program runs.
  char *memory = mmap((void *)WATCHED, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  if (memory == MAP_FAILED)
    return 1;
  madvise(memory, bytes, MADV_NOHUGEPAGE);
  touch_pages(memory + PAGE, count);
  // Its page's fault comes here, and not between the writes.
  memory[PAGE - 1] = 1;
  write_word((long long *)memory, count);
  for (long long i = 0; i < count; i++)
    syscall(SYS_getppid);
#ifdef __aarch64__
  __asm__ volatile("1: subs %0, %0, #1; b.ne 1b" : "+r"(rounds) : : "cc");
#else
  __asm__ volatile("1: dec %0; jnz 1b" : "+r"(rounds) : : "cc");
#endif
  return 0;
}
