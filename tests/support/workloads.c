/* Processes with known behaviour, for tests and benchmarks. Built static, so that they run in any container. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <time.h>
#include <unistd.h>

static volatile int ready;
static void *idle(void *unused) { for (;;) pause(); return unused; }
__attribute__((noinline)) static void queue_poll(void) { while (!ready) {} }
static void *spin(void *name) { prctl(PR_SET_NAME, name); queue_poll(); return 0; }
static void stop_spinning(int number) { ready = number; }
static void crash(int unused) { __builtin_trap(); }
char *volatile held;

/* Uses this many milliseconds of CPU in each second. */
static void *duty(void *milliseconds) {
  for (;;) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    double end = now.tv_sec + now.tv_nsec / 1e9 + (long)milliseconds / 4e3;
    while (now.tv_sec + now.tv_nsec / 1e9 < end) clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    usleep(250000 - (long)milliseconds * 250);
  }
}

/* With a file table of its own, it is this thread that closes the file when the process exits. */
static void *open_alone(void *path) {
  if (unshare(CLONE_FILES) || open(path, O_RDONLY) < 0) exit(1);
  return idle(0);
}

static void start(int count, void *(*body)(void *), void *argument) {
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, 32768);
  pthread_attr_setguardsize(&small, 0);
  for (pthread_t thread; count > 0; count--)
    if (pthread_create(&thread, &small, body, argument)) { perror("pthread_create"); exit(1); }
}

int main(int argc, char **argv) {
  const char *mode = argv[1];
  int number = argc > 2 ? atoi(argv[2]) : 0;
  if (!strcmp(mode, "spin")) spin("spinner");
  if (!strcmp(mode, "child") && !fork()) spin("spinner");
  if (!strcmp(mode, "zombie") && !fork()) return 0;
  if (!strcmp(mode, "zombies")) for (int i = 0; i < number; i++) if (!fork()) return 0;
  if (!strcmp(mode, "nest")) { /* its child is PID 1 of a new PID namespace */
    if (unshare(CLONE_NEWPID)) { perror("unshare"); return 1; }
    if (!fork()) prctl(PR_SET_NAME, "nested");
  }
  if (!strcmp(mode, "threads")) { /* threads COUNT [MILLICORES of the one that works] */
    int millicores = argc > 3 ? atoi(argv[3]) : 0;
    start(number / 2, idle, 0);
    if (millicores) start(1, millicores < 1000 ? duty : spin, millicores < 1000 ? (void *)(long)millicores : "queue");
    start(number - number / 2 - 1 - !!millicores, idle, 0);
  }
  if (!strcmp(mode, "burst")) { /* spins for some seconds at each SIGUSR1 */
    signal(SIGUSR1, stop_spinning), signal(SIGALRM, stop_spinning);
    for (;;) { pause(); ready = 0; alarm(number); queue_poll(); }
  }
  if (!strcmp(mode, "ioctl")) {
    int ends[2], waiting;
    if (pipe(ends)) return 1;
    for (;; usleep(1)) for (int i = 0; i < 5000; i++) ioctl(ends[0], FIONREAD, &waiting);
  }
  if (!strcmp(mode, "grow")) /* by this many MiB a second */
    for (prctl(PR_SET_NAME, "grower");; usleep(250000)) {
      volatile char *block = malloc(number << 18);
      for (int i = 0; i < number << 18; i += 4096) block[i] = 1;
    }
  if (!strcmp(mode, "write")) { /* write PATH [microseconds between writes] */
    int file = open(argv[2], O_WRONLY | O_CREAT, 0644);
    while (pwrite(file, "x", 1, 0) == 1 && !fsync(file)) usleep(argc > 3 ? atoi(argv[3]) : 200000);
    return 1;
  }
  if (!strcmp(mode, "hold")) memset(held = malloc((long)number << 20), 1, (long)number << 20); /* this many MiB */
  if (!strcmp(mode, "crash")) signal(SIGTERM, crash);
  if (!strcmp(mode, "linger")) start(3, idle, 0), start(1, open_alone, argv[2]); /* linger PATH */
  if (!strcmp(mode, "trace")) /* stops a process, and holds it even at its exit */
    if (ptrace(PTRACE_SEIZE, number, 0, PTRACE_O_TRACEEXIT) || ptrace(PTRACE_INTERRUPT, number, 0, 0)) return 1;
  idle(0);
}
