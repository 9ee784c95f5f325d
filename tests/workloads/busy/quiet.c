// quiet MODE SECONDS [NUMBER]: a service that mostly waits, and prints how often and how long.
//
//   replies    asks a thread of its own four times a second, which answers after 40 ms
//   pool       seven threads share two connections, beside twenty of the same name that have no work
//   parked     one thread waits all the time
//   threads    NUMBER threads make a fast call between sleeps of 0.5 to 2 s
//   processes  NUMBER processes do the same
//   brief      every 40 ms a new thread sleeps for 300 ms, and ends
//   refused    connects to a closed port twenty times in a row, ten times a second
//   fsync      half-way, one fsync takes 200 ms, as the FUSE server NUMBER is stopped meanwhile
#include "../common.h"
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

static struct { _Atomic long long count, wait_ns, longest_ns, lives_ns; } * truth;
static long long end_ns;
static int requests[2], replies[2], free_connections = 2, has_ended;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_connection = PTHREAD_COND_INITIALIZER, has_work = PTHREAD_COND_INITIALIZER;

static long long now(void) { return now_ns(CLOCK_MONOTONIC); }

#define TIMED(wait)                                                                                                    \
  do {                                                                                                                 \
    long long length = -now();                                                                                         \
    wait;                                                                                                              \
    length += now();                                                                                                   \
    truth->count++;                                                                                                    \
    truth->wait_ns += length;                                                                                          \
    for (long long most = truth->longest_ns;                                                                           \
         length > most && !atomic_compare_exchange_weak(&truth->longest_ns, &most, length);)                           \
      continue;                                                                                                        \
  } while (0)

static void *live(void *work) {
  ((void (*)(void))work)();
  truth->lives_ns += now();
  return NULL;
}

static pthread_t start(void (*work)(void)) {
  pthread_t thread;
  pthread_attr_t small;
  truth->lives_ns -= now();
  if (pthread_attr_init(&small) || pthread_attr_setstacksize(&small, 128 << 10) ||
      pthread_create(&thread, &small, live, work))
    exit(1);
  return thread;
}

static void run_threads(long count, void (*work)(void)) {
  pthread_t *threads = calloc(count, sizeof *threads);
  for (long nth = 0; nth < count; nth++)
    threads[nth] = start(work);
  for (long nth = 0; nth < count; nth++)
    pthread_join(threads[nth], NULL);
  free(threads);
}

FRAME static void send_reply(void) {
  if (write(replies[1], "", 1) != 1)
    exit(1);
}

static void answer(void) {
  for (char byte; read(requests[0], &byte, 1) == 1; send_reply())
    usleep(40000);
}

// No other code here calls `readv`.
FRAME static void fetch_reply(void) {
  char byte;
  if (write(requests[1], "", 1) != 1)
    exit(1);
  TIMED(if (readv(replies[0], &(struct iovec){&byte, 1}, 1) != 1) exit(1));
}

static void ask(void) {
  if (pipe(requests) || pipe(replies))
    exit(1);
  pthread_t server = start(answer);
  for (; now() < end_ns; usleep(210000))
    fetch_reply();
  close(requests[1]);
  pthread_join(server, NULL);
}

FRAME static void borrow_connection(void) {
  pthread_mutex_lock(&lock);
  while (!free_connections)
    TIMED(pthread_cond_wait(&has_connection, &lock));
  free_connections--;
  pthread_mutex_unlock(&lock);
  NOT_A_TAIL_CALL();
}

static void serve(void) {
  for (; now() < end_ns; usleep(5000)) {
    borrow_connection();
    usleep(200000);
    pthread_mutex_lock(&lock);
    free_connections++;
    pthread_cond_signal(&has_connection);
    pthread_mutex_unlock(&lock);
  }
}

FRAME static void await_work(void) {
  pthread_mutex_lock(&lock);
  while (!has_ended)
    pthread_cond_wait(&has_work, &lock);
  pthread_mutex_unlock(&lock);
  NOT_A_TAIL_CALL();
}

static void park(void) { TIMED(await_work()); }

static void beside_parked(int count, void (*parked)(void), int servers) {
  pthread_t threads[count];
  for (int nth = 0; nth < count; nth++)
    threads[nth] = start(parked);
  servers ? run_threads(servers, serve) : (void)usleep((end_ns - now()) / 1000);
  pthread_mutex_lock(&lock);
  has_ended = 1;
  pthread_cond_broadcast(&has_work);
  pthread_mutex_unlock(&lock);
  for (int nth = 0; nth < count; nth++)
    pthread_join(threads[nth], NULL);
}

FRAME static void nap(long micros) { TIMED(usleep(micros)); }

static void doze(void) {
  for (unsigned seed = gettid(); now() < end_ns; syscall(SYS_getppid))
    nap(500000 + rand_r(&seed) % 1500000);
}

static void nap_once(void) { nap(300000); }

static void start_brief_threads(void) {
  while (now() < end_ns) {
    pthread_detach(start(nap_once));
    // Not a sleep, so that those are all the others'.
    poll(NULL, 0, 40);
  }
  poll(NULL, 0, 1000);
}

static void run_processes(long count) {
  for (long nth = 0; nth < count; nth++) {
    truth->lives_ns -= now();
    pid_t child = fork();
    if (child <= 0) {
      live(doze);
      _exit(child);
    }
  }
  while (wait(NULL) > 0)
    continue;
}

FRAME static void dial(void) {
  struct sockaddr_in closed = {AF_INET, htons(1), {htonl(INADDR_LOOPBACK)}, {0}};
  int peer = socket(AF_INET, SOCK_STREAM, 0);
  TIMED(if (!connect(peer, (struct sockaddr *)&closed, sizeof closed)) exit(1));
  close(peer);
}

static void dial_in_bursts(void) {
  for (; now() < end_ns; usleep(100000))
    for (int nth = 0; nth < 20; nth++)
      dial();
}

static pid_t server;

static void resume_server(void) {
  usleep(200000);
  kill(server, SIGCONT);
}

FRAME static void save_ledger(int file) { TIMED(if (fsync(file)) exit(1)); }

static void sync_once(void) {
  int file = open("ledger", O_CREAT | O_WRONLY, 0600);
  usleep((end_ns - now()) / 2000);
  if (write(file, "", 1) != 1 || kill(server, SIGSTOP))
    exit(1);
  usleep(100000);
  pthread_t helper = start(resume_server);
  save_ledger(file);
  pthread_join(helper, NULL);
}

int main(int argc, char **argv) {
  truth = mmap(NULL, sizeof *truth, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  long long start_ns = now(), number = argument(argc, argv, 3, 1);
  end_ns = start_ns + argument(argc, argv, 2, 1) * 1000000000;
  server = (pid_t)number;
  if (IS("replies"))
    ask();
  if (IS("pool"))
    beside_parked(20, await_work, 7);
  if (IS("parked"))
    beside_parked(1, park, 0);
  if (IS("threads"))
    run_threads(number, doze);
  if (IS("processes"))
    run_processes(number);
  if (IS("brief"))
    start_brief_threads();
  if (IS("refused"))
    dial_in_bursts();
  if (IS("fsync"))
    sync_once();
  printf("count %lld\nwait_ns %lld\nlongest_ns %lld\nlives_ns %lld\n", truth->count, truth->wait_ns, truth->longest_ns,
         truth->lives_ns + now() - start_ns);
  return 0;
}
