// leak: touches 64 new pages every 75 ms, for a second and a half.
#include "common.h"
#include <unistd.h>

enum { BYTES = 64 << 12 };
static char *volatile kept;

FRAME static void leak(void) {
  kept = malloc(BYTES);
  memset(kept, 1, BYTES);
  NOT_A_TAIL_CALL();
}

int main(void) {
  for (int i = 0; i < 20; i++) {
    leak();
    usleep(75000);
  }
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  printf("faults %ld\n", usage.ru_minflt);
  return 0;
}
