// service PORT JOB: an HTTP server with an acceptor, a pool of workers and a timer. `GET /MS` does the job for so long.
#include "../common.h"
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { WORKERS = 8, CONNECTIONS = 2, QUEUE = 64, RATES_PORT = 8000, CLOSED_PORT = 7999 };
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER, stock_lock = PTHREAD_MUTEX_INITIALIZER,
                       pool_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_job = PTHREAD_COND_INITIALIZER, has_connection = PTHREAD_COND_INITIALIZER;
static int listener, queue[QUEUE], queued, taken, free_connections = CONNECTIONS;
static void (*job)(int ms);

static struct sockaddr_in address_of(int port) {
  return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

FRAME static int dial(int port) {
  struct sockaddr_in address = address_of(port);
  int peer = socket(AF_INET, SOCK_STREAM, 0);
  if (!connect(peer, (struct sockaddr *)&address, sizeof address))
    return peer;
  close(peer);
  return -1;
}

FRAME static void write_audit_log(int ms) {
  usleep(ms * 1000);
  NOT_A_TAIL_CALL();
}

FRAME static void reserve_stock(int ms) {
  pthread_mutex_lock(&stock_lock);
  write_audit_log(ms);
  pthread_mutex_unlock(&stock_lock);
}

FRAME static void fetch_rates(int ms) {
  char text[512];
  int peer = dial(RATES_PORT);
  if (dprintf(peer, "GET /%d HTTP/1.0\r\n\r\n", ms) < 0 || read(peer, text, sizeof text) <= 0)
    exit(1);
  close(peer);
}

FRAME static void borrow_connection(void) {
  pthread_mutex_lock(&pool_lock);
  while (!free_connections)
    pthread_cond_wait(&has_connection, &pool_lock);
  free_connections--;
  pthread_mutex_unlock(&pool_lock);
}

FRAME static void return_connection(void) {
  pthread_mutex_lock(&pool_lock);
  free_connections++;
  pthread_cond_signal(&has_connection);
  pthread_mutex_unlock(&pool_lock);
}

FRAME static void load_order(int ms) {
  borrow_connection();
  fetch_rates(ms);
  return_connection();
}

FRAME static void price_order(int ms) {
  long long end = now_ns(CLOCK_THREAD_CPUTIME_ID) + ms * 1000000LL;
  while (now_ns(CLOCK_THREAD_CPUTIME_ID) < end)
    for (int i = 0; i < 500000; i++)
      __asm__ volatile("");
}

FRAME static void notify_warehouse(int ms) {
  for (int tries = 10; tries < ms; tries++)
    dial(CLOSED_PORT);
}

FRAME static void append_ledger(int ms) {
  static char block[1 << 18];
  int file = open(".", O_TMPFILE | O_WRONLY, 0600);
  for (int blocks = 10; blocks < ms; blocks++)
    if (pwrite(file, block, sizeof block, 0) < 0 || fsync(file))
      exit(1);
  close(file);
}

// A long job keeps 2 KiB for each millisecond, and prints all that is kept.
FRAME static void keep_receipt(int ms) {
  static char *receipts;
  static size_t kept;
  if (ms < 10)
    return;
  char *receipt = memset(malloc((size_t)ms << 11), 1, (size_t)ms << 11);
  memcpy(receipt, (void *)&receipts, sizeof receipts);
  receipts = receipt;
  dprintf(1, "%zu\n", kept += (size_t)ms << 11);
}

FRAME static void serve(int client) {
  char request[512] = "";
  if (read(client, request, sizeof request - 1) > 0) {
    job((int)strtol(request + strlen("GET /"), NULL, 10));
    dprintf(client, "HTTP/1.0 200 OK\r\n\r\n");
  }
  close(client);
}

FRAME static int next_client(void) {
  pthread_mutex_lock(&queue_lock);
  while (taken == queued)
    pthread_cond_wait(&has_job, &queue_lock);
  int client = queue[taken++ % QUEUE];
  pthread_mutex_unlock(&queue_lock);
  return client;
}

static void *work(void *unused) {
  for (;;)
    serve(next_client());
  return unused;
}

// With no acceptor, the workers take turns at accepting.
static void *take_turns(void *unused) {
  for (;;) {
    pthread_mutex_lock(&queue_lock);
    int client = accept(listener, NULL, NULL);
    pthread_mutex_unlock(&queue_lock);
    serve(client);
  }
  return unused;
}

static void *flush_metrics(void *unused) {
  for (;;)
    usleep(500000);
  return unused;
}

static void run_event_loop(void) {
  struct epoll_event event = {.events = EPOLLIN};
  int events = epoll_create1(0);
  epoll_ctl(events, EPOLL_CTL_ADD, listener, &event);
  for (;;)
    if (epoll_wait(events, &event, 1, -1) > 0)
      serve(accept(listener, NULL, NULL));
}

int main(int argc, char **argv) {
  static const struct {
    const char *name;
    void (*job)(int);
  } jobs[] = {{"mutex", reserve_stock},  {"pool", load_order},          {"peer", fetch_rates},
              {"hot", price_order},      {"refused", notify_warehouse}, {"disk", append_ledger},
              {"loop", write_audit_log}, {"turns", fetch_rates},        {"leak", keep_receipt}};
  struct sockaddr_in address = address_of((int)argument(argc, argv, 1, 0));
  for (size_t at = 0; at < sizeof jobs / sizeof *jobs && argc > 2; at++)
    job = strcmp(argv[2], jobs[at].name) ? job : jobs[at].job;
  listener = socket(AF_INET, SOCK_STREAM, 0);
  if (!job || bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, QUEUE))
    return 1;
  pthread_t thread;
  pthread_create(&thread, NULL, flush_metrics, NULL);
  if (!strcmp(argv[2], "loop"))
    run_event_loop();
  int has_acceptor = strcmp(argv[2], "turns");
  for (int i = 0; i < WORKERS; i++)
    pthread_create(&thread, NULL, has_acceptor ? work : take_turns, NULL);
  if (!has_acceptor)
    return pthread_join(thread, NULL);
  for (;;) {
    int client = accept(listener, NULL, NULL);
    pthread_mutex_lock(&queue_lock);
    queue[queued++ % QUEUE] = client;
    pthread_cond_signal(&has_job);
    pthread_mutex_unlock(&queue_lock);
  }
}
