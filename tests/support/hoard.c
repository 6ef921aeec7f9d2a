/* Holds so many of one thing, prints a line, and waits: hoard WHAT COUNT [ARGUMENT]. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

static void *idle(void *unused) { for (;;) pause(); return unused; }
static int must(int result) { if (result < 0) { perror("hoard"); exit(1); } return result; }

/* One datagram from each of so many ports. */
static void flows(int count, const char *address) {
  struct sockaddr_in to = {AF_INET, htons(9999), {inet_addr(address)}};
  for (int i = 0; i < count; i++) {
    struct sockaddr_in from = {AF_INET, htons(20000 + i)};
    int link = must(socket(AF_INET, SOCK_DGRAM, 0));
    if (!bind(link, (void *)&from, sizeof from)) sendto(link, "", 1, 0, (void *)&to, sizeof to);
    close(link);
  }
}

int main(int argc, char **argv) {
  const char *what = argv[1];
  int count = atoi(argv[2]);
  struct rlimit files;
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  if (getenv("AS_USER")) must(setuid(atoi(getenv("AS_USER"))));
  prctl(PR_SET_NAME, what);
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, 32768);
  pthread_attr_setguardsize(&small, 0);
  int watcher = strcmp(what, "watches") ? -1 : must(inotify_init());
  for (int i = 0; i < count; i++) {
    char path[4096];
    pthread_t thread;
    if (!strcmp(what, "instances")) must(inotify_init());
    if (!strcmp(what, "files")) must(open("/dev/null", O_RDONLY));
    if (!strcmp(what, "threads")) must(-pthread_create(&thread, &small, idle, 0));
    if (!strcmp(what, "zombies") && !must(fork())) _exit(0);
    if (!strcmp(what, "mebibytes")) mmap(0, 1 << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (watcher >= 0) {
      snprintf(path, sizeof path, "%s/%d", argv[3], i);
      close(must(creat(path, 0600)));
      must(inotify_add_watch(watcher, path, IN_MODIFY));
    }
  }
  for (int i = getenv("CHILDREN") ? atoi(getenv("CHILDREN")) : 0; i > 0; i--)
    if (!must(fork())) { prctl(PR_SET_PDEATHSIG, SIGKILL); idle(0); }
  if (!strcmp(what, "flows")) flows(count, argv[3]);
  puts("holding");
  fflush(stdout);
  while (!strcmp(what, "flows")) { sleep(10); flows(count, argv[3]); }
  idle(0);
}
