// moved HOW WHAT MILLISECONDS [PAUSE [FILE]]: moves its own code, waits until FILE exists, spins in that code, and
// sleeps. It can also be built as a library.
//
// HOW is one of the ways in loader.c. WHAT is `text` for the whole segment, `page` for the page that spins, `all` for
// the segments of constants too, or `foreign` to put other code in place of that page.
#include "moved.h"
#include <sys/prctl.h>

// Each has a page to itself.
#define ON_ITS_OWN_PAGE FRAME __attribute__((aligned(PAGE)))

ON_ITS_OWN_PAGE static void count(long turns) {
  while (turns--)
    __asm__ volatile("");
}

ON_ITS_OWN_PAGE static void other_count(long turns) {
  for (volatile long turn = 0; turn < turns;)
    turn += 8;
}

ON_ITS_OWN_PAGE static void work(long long ms) {
  for (long long end = now_ns(CLOCK_THREAD_CPUTIME_ID) + ms * 1000000; now_ns(CLOCK_THREAD_CPUTIME_ID) < end;)
    count(10000000);
}

static void move_segment(const char *how, const void *inside) {
  struct segment segment = segment_of(inside);
  replace(how, segment.start, segment.length, segment.start);
}

extern const char __ehdr_start; // NOLINT(bugprone-reserved-identifier): the linker defines it

int main(int argc, char **argv) {
  const char *how = argv[1], *what = argv[2];
  char name[16];
  snprintf(name, sizeof name, "%s-%s", how, what);
  if (!strcmp(what, "page") || !strcmp(what, "foreign"))
    replace(how, (char *)count, PAGE, (char *)(strcmp(what, "page") ? other_count : count));
  else
    move_segment(how, (char *)count);
  if (!strcmp(what, "all")) {
    move_segment(how, &__ehdr_start);
    move_segment(how, "a constant");
  }
  prctl(PR_SET_NAME, name);
  puts("moved");
  fflush(stdout);
  while (argc > 5 && access(argv[5], F_OK))
    usleep(100000);
  work(argument(argc, argv, 3, 1000));
  puts("done");
  fflush(stdout);
  usleep(argument(argc, argv, 4, 0) * 1000);
  return 0;
}
