// Programs that end in each of the ways that look alike in the API. Usage: endings MODE [NUMBER]
//
// Most behave well until the file /test/end appears, so that a test can first start them all.
#define _GNU_SOURCE
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

static volatile sig_atomic_t stopping;
static pthread_mutex_t first = PTHREAD_MUTEX_INITIALIZER, second = PTHREAD_MUTEX_INITIALIZER;

static int is_time(void) { return access("/test/end", F_OK) == 0; }

static void wait_for_the_time(void) {
  while (!is_time()) sleep(1);
}

static void note_stop(int number) { stopping = 1; }

// Without SA_RESTART, so that it interrupts accept and sleep.
static void handle_sigterm(void) { sigaction(SIGTERM, &(struct sigaction){.sa_handler = note_stop}, NULL); }

static double cpu_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

static void work(double seconds) {
  double until = cpu_seconds() + seconds;
  while (cpu_seconds() < until)
    for (volatile int i = 0; i < 100000; i++) {}
}

static void *lock_backwards(void *unused) {
  pthread_mutex_lock(&second);
  pthread_mutex_lock(&first);
  return NULL;
}

static void deadlock(void) {
  pthread_t other;
  pthread_mutex_lock(&first);
  pthread_create(&other, NULL, lock_backwards, NULL);
  while (pthread_mutex_trylock(&second) == 0) {
    pthread_mutex_unlock(&second);
    usleep(10000);
  }
  pthread_mutex_lock(&second);
}

// Answers HTTP, and exits with 0 on SIGTERM once the request in hand is done.
static int serve(const char *mode, int port) {
  struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_ANY)}};
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
  if (bind(listener, (void *)&address, sizeof address) || listen(listener, 128)) return 1;
  handle_sigterm();
  while (!stopping) {
    char request[2048];
    int client = accept(listener, NULL, NULL), status = 200;
    if (client < 0) continue;
    if (read(client, request, sizeof request) > 0) {
      if (!strcmp(mode, "serve-costly") && is_time()) work(0.6);
      if (!strcmp(mode, "serve-deadlock") && is_time()) deadlock();
      if (!strcmp(mode, "serve-errors") && is_time()) status = 500;
      int length = sprintf(request, "HTTP/1.0 %d X\r\nContent-Length: 0\r\n\r\n", status);
      send(client, request, length, MSG_NOSIGNAL);
    }
    close(client);
  }
  return 0;
}

static int ask(int port) {
  struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  handle_sigterm();
  while (!stopping) {
    char answer[256];
    int server = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(server, (void *)&address, sizeof address) == 0 && send(server, "GET /\r\n\r\n", 9, MSG_NOSIGNAL) > 0)
      while (read(server, answer, sizeof answer) > 0) {}
    close(server);
    usleep(500000);
  }
  return 0;
}

int main(int count, char **arguments) {
  const char *mode = arguments[1];
  int number = count > 2 ? atoi(arguments[2]) : 0;
  prctl(PR_SET_NAME, mode);
  if (!strncmp(mode, "serve", 5)) return serve(mode, number);
  if (!strcmp(mode, "ask")) return ask(number);
  if (!strcmp(mode, "reaper")) kill(number, SIGKILL);
  if (!strcmp(mode, "reaper") || !strcmp(mode, "no-handler") || !strcmp(mode, "to-be-killed"))
    for (;;) pause();
  if (!strcmp(mode, "obeys") || !strcmp(mode, "slow-shutdown")) {
    handle_sigterm();
    while (!stopping) sleep(1);
    for (; !strcmp(mode, "slow-shutdown"); usleep(100000)) work(0.05);
    return number;
  }
  wait_for_the_time();
  if (!strcmp(mode, "segfault")) *(volatile int *)(long)number = 1;
  if (!strcmp(mode, "abort")) abort();
  if (!strcmp(mode, "allocate"))
    for (char *volatile block;; usleep(20000)) memset(block = malloc(1 << 20), 1, 1 << 20);
  return number;
}
