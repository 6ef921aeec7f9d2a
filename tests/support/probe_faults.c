/* Servers that fail a probe in known ways: probe_faults MODE ADDRESS PORT. Each prints its port once it listens. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t locks[2] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};
static pthread_barrier_t both;

static void leave(int unused) { _exit(0); }

static void *lock_crosswise(void *first) {
  pthread_mutex_lock(&locks[!!first]);
  pthread_barrier_wait(&both);
  pthread_mutex_lock(&locks[!first]);
  return 0;
}

static void deadlock(void) {
  pthread_t other;
  pthread_barrier_init(&both, 0, 2);
  pthread_create(&other, 0, lock_crosswise, &other);
  lock_crosswise(0);
}

int main(int argc, char **argv) {
  const char *mode = argv[1], answer[] = "HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n";
  struct sockaddr_in address = {AF_INET, htons(atoi(argv[3])), {inet_addr(argv[2])}};
  socklen_t length = sizeof address;
  char request[4096];
  signal(SIGTERM, leave), signal(SIGPIPE, SIG_IGN);
  if (!strcmp(mode, "silent")) for (;;) pause();
  if (!strcmp(mode, "busy")) for (;;) {}
  if (!strcmp(mode, "ask")) /* waits for that address to answer */
    for (;; sleep(1)) {
      int peer = socket(AF_INET, SOCK_STREAM, 0);
      if (!connect(peer, (void *)&address, length) && read(peer, request, 1) > 0) return 0;
      close(peer);
    }
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, (void *)&address, length) || listen(listener, strcmp(mode, "full") ? 128 : 1)) return 1;
  getsockname(listener, (void *)&address, &length);
  printf("%d\n", ntohs(address.sin_port)), fflush(stdout);
  if (!strcmp(mode, "full") || !strcmp(mode, "deaf")) for (;;) pause();
  for (;;) { /* serve, or deadlock, which does so at its first request */
    int client = accept(listener, 0, 0);
    if (read(client, request, sizeof request) > 0 && !strcmp(mode, "deadlock")) deadlock();
    if (write(client, answer, sizeof answer - 1) < 0) {}
    close(client);
  }
}
