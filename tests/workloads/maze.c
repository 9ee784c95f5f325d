// maze MILLISECONDS: spins at the end of ever new paths of calls, so that nearly each sample has a stack of its own.
#include "common.h"

static void (*turns[4])(int, unsigned *);

#define TURN(name)                                                                                                     \
  FRAME static void name(int depth, unsigned *seed) {                                                                  \
    for (int i = 0; i < (depth ? 0 : 30000); i++)                                                                      \
      __asm__ volatile("");                                                                                            \
    if (depth)                                                                                                         \
      turns[rand_r(seed) % 4](depth - 1, seed);                                                                        \
    NOT_A_TAIL_CALL();                                                                                                 \
  }
TURN(north)
TURN(east)
TURN(south)
TURN(west)
static void (*turns[4])(int, unsigned *) = {north, east, south, west};

int main(int argc, char **argv) {
  for (unsigned seed = 1; now_ns(CLOCK_PROCESS_CPUTIME_ID) < argument(argc, argv, 1, 1000) * 1000000;)
    north(150, &seed);
  print_cpu_time();
  return 0;
}
