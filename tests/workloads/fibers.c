// Spins in a coroutine of Boost.Context, whose stack begins with a return address that no call has pushed.
#include <stdlib.h>
#include <time.h>

struct transfer {
  void *context, *data;
};

void *make_fcontext(void *top, size_t size, void (*entry)(struct transfer));
struct transfer jump_fcontext(void *to, void *data);

enum { STACK_BYTES = 256 << 10 };

__attribute__((noinline)) static void spin(void) {
  while (clock() < CLOCKS_PER_SEC / 2)
    for (volatile int turn = 0; turn < 100000; turn++)
      ;
}

__attribute__((noinline)) static void in_fiber(struct transfer from) {
  spin();
  jump_fcontext(from.context, 0);
  abort();
}

int main(void) {
  char *stack = malloc(STACK_BYTES);
  jump_fcontext(make_fcontext(stack + STACK_BYTES, STACK_BYTES, in_fiber), 0);
  free(stack);
}
