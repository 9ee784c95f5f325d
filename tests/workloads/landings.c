// landings PLACE [MILLISECONDS]: spends its time where a frame is unusual, or half made.
#include "common.h"
#include <alloca.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

static long long ms;
volatile long sum;

#define REPEAT(statement)                                                                                              \
  for (long long end = now_ns(CLOCK_THREAD_CPUTIME_ID) + ms * 1000000; now_ns(CLOCK_THREAD_CPUTIME_ID) < end;)         \
    for (int turn = 0; turn < 200000; turn++)                                                                          \
  statement

FRAME static void plain(void) {
  spin(ms);
  NOT_A_TAIL_CALL();
}

// It is nothing but a prologue and an epilogue.
#ifdef __aarch64__
FRAME static void saves_all(void) { __asm__ volatile("" ::: "x19", "x20", "x21", "x22", "x30"); }
#elif defined __i386__
FRAME static void saves_all(void) { __asm__ volatile("" ::: "ebx", "esi", "edi"); }
#else
FRAME static void saves_all(void) { __asm__ volatile("" ::: "rbx", "r12", "r13", "r14", "r15"); }
#endif

FRAME static void prologues(void) { REPEAT(saves_all()); }

FRAME static void stubs(void) { REPEAT(sum += labs(turn)); }

// With both, only an expression gives the frame's address.
FRAME static void realigned(size_t bytes) {
  volatile char aligned[64] __attribute__((aligned(64)));
  volatile char *room = alloca(bytes);
  aligned[0] = room[0] = 0;
  plain();
  room[0] = aligned[0];
}

#ifdef __x86_64__
// As OpenSSL's assembly does, it keeps its frame's address in a scratch register that its own callee leaves alone.
void by_hand(long turns);
__asm__(".text; .type by_hand, @function; by_hand: .cfi_startproc; mov %rsp, %rax; .cfi_def_cfa_register %rax;"
        "and $-128, %rsp; call helper; mov %rax, %rsp; .cfi_def_cfa_register %rsp; ret; .cfi_endproc;"
        ".size by_hand, . - by_hand;"
        ".type helper, @function; helper: .cfi_startproc; dec %rdi; jnz helper; ret; .cfi_endproc");

FRAME static void assembly(void) { REPEAT(by_hand(100)); }
#endif

FRAME __attribute__((noreturn)) static void last_words(void) {
  plain();
  _exit(0);
}

// The address that its call would return to lies past its end.
FRAME static void never_returns(void) { last_words(); }

FRAME static void handler(int number) {
  (void)number;
  plain(); // NOLINT(bugprone-signal-handler): only this thread sends it
  NOT_A_TAIL_CALL();
}

FRAME static void sleepy_handler(int number) {
  (void)number;
  usleep(ms * 1000); // NOLINT(bugprone-signal-handler): only this thread sends it
  NOT_A_TAIL_CALL();
}

FRAME static void interrupted(void (*action)(int)) {
  enum { BYTES = 64 << 10 };
  sigaltstack(&(stack_t){.ss_sp = malloc(BYTES), .ss_size = BYTES}, NULL);
  sigaction(SIGUSR1, &(struct sigaction){.sa_handler = action, .sa_flags = SA_ONSTACK}, NULL);
  raise(SIGUSR1);
  NOT_A_TAIL_CALL();
}

FRAME static void roomy(void) {
  volatile char room[40 << 10];
  for (size_t at = 0; at < sizeof room; at += 1024)
    room[at] = 0;
  plain();
  NOT_A_TAIL_CALL();
}

FRAME static void coroutine(void) {
  roomy();
  NOT_A_TAIL_CALL();
}

#ifdef __GLIBC__
FRAME static void start_coroutine(void) {
  enum { BYTES = 96 << 10 };
  static ucontext_t ours, theirs;
  getcontext(&theirs);
  theirs.uc_stack = (stack_t){.ss_sp = malloc(BYTES), .ss_size = BYTES};
  theirs.uc_link = &ours;
  makecontext(&theirs, coroutine, 0);
  swapcontext(&ours, &theirs);
}
#endif

// Each counts down its first argument. The last calls its second one instead.
#ifdef __aarch64__
typedef unsigned Code[8];
static const Code FRAMELESS = {0xf1000400, 0x54ffffe1, 0xd65f03c0};
static const Code WITH_POINTER = {0xa9be7bfd, 0x910003fd, 0xf1000400, 0x54ffffe1, 0xa8c27bfd, 0xd65f03c0};
static const Code WITH_LOCALS = {0xd10083ff, 0xf1000400, 0x54ffffe1, 0x910083ff, 0xd65f03c0};
static const Code CALLS_BACK = {0xf81f0ffe, 0xd63f0020, 0xf84107fe, 0xd65f03c0};
#else
typedef char Code[32];
static const Code FRAMELESS = "\x48\xff\xcf\x75\xfb\xc3";
static const Code WITH_POINTER = "\x55\x48\x89\xe5\x48\xff\xcf\x75\xfb\x5d\xc3";
static const Code WITH_LOCALS = "\x6a\x01\x6a\x01\x6a\x01\x48\xff\xcf\x75\xfb\x48\x83\xc4\x18\xc3";
static const Code CALLS_BACK = "\x6a\x01\xff\xd6\x58\xc3";
#endif

FRAME static void compiled(const Code bytes) {
  char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memcpy(code, bytes, sizeof(Code));
  __builtin___clear_cache(code, code + sizeof(Code));
  mprotect(code, 4096, PROT_READ | PROT_EXEC);
  for (long long end = now_ns(CLOCK_THREAD_CPUTIME_ID) + ms * 1000000; now_ns(CLOCK_THREAD_CPUTIME_ID) < end;)
    ((void (*)(long, void (*)(void)))code)(10000000, plain);
}

int main(int argc, char **argv) {
  ms = argument(argc, argv, 2, 1000);
  if (IS("prologue"))
    prologues();
  else if (IS("plt"))
    stubs();
  else if (IS("expression"))
    realigned(argc);
#ifdef __x86_64__
  else if (IS("assembly"))
    assembly();
#endif
  else if (IS("noreturn"))
    never_returns();
  else if (IS("altstack"))
    interrupted(handler);
  else if (IS("altstack-sleep"))
    interrupted(sleepy_handler);
#ifdef __GLIBC__
  else if (IS("coroutine"))
    start_coroutine();
#endif
  else if (IS("jit-frameless"))
    compiled(FRAMELESS);
  else if (IS("jit-pointer"))
    compiled(WITH_POINTER);
  else if (IS("jit-locals"))
    compiled(WITH_LOCALS);
  else if (IS("jit-callback"))
    compiled(CALLS_BACK);
  else
    coroutine();
  print_cpu_time();
  return 0;
}
