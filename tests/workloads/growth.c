// Makes resident memory grow in each way that the kernel has: 70 and 30 MiB by small pages, and 64 MiB by each other.
#define _GNU_SOURCE
#include "common.h"
#include <sys/mman.h>

enum { MIB = 1 << 20 };

static char *reserve(size_t bytes, int flags) {
  return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
}

static void fill(size_t bytes, int flags, int advice) {
  char *memory = reserve(bytes, flags);
  madvise(memory, bytes, advice);
  memset(memory, 1, bytes);
}

FRAME static void heavy(void) {
  fill(7UL * MIB, MAP_PRIVATE, MADV_NOHUGEPAGE);
  NOT_A_TAIL_CALL();
}

FRAME static void light(void) {
  fill(3UL * MIB, MAP_PRIVATE, MADV_NOHUGEPAGE);
  NOT_A_TAIL_CALL();
}

FRAME static void huge(void) {
  fill(64UL * MIB, MAP_PRIVATE, MADV_HUGEPAGE);
  NOT_A_TAIL_CALL();
}

FRAME static void shared(void) {
  fill(64UL * MIB, MAP_SHARED, MADV_NORMAL);
  NOT_A_TAIL_CALL();
}

FRAME static void populated(void) {
  reserve(64UL * MIB, MAP_PRIVATE | MAP_POPULATE);
  NOT_A_TAIL_CALL();
}

FRAME static void untouched(void) {
  reserve(64UL * MIB, MAP_PRIVATE);
  NOT_A_TAIL_CALL();
}

int main(void) {
  for (int round = 0; round < 10; round++) {
    heavy();
    light();
  }
  huge();
  shared();
  populated();
  untouched();
}
