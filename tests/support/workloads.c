/* Processes with known behaviour, for tests and benchmarks. Built static, so that they run in any container. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/io_uring.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>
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

static char *touched(long bytes) {
  char *block = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(block, bytes, MADV_NOHUGEPAGE);
  for (long i = 0; i < bytes; i += 4096) block[i] = 1;
  return block;
}

/* Waits in io_uring for a pipe that nobody writes to, as an idle server does for its sockets. */
static void wait_in_io_uring(void) {
  struct io_uring_params params = {0};
  int ends[2], ring = syscall(SYS_io_uring_setup, 1, &params), shared = PROT_READ | PROT_WRITE;
  if (ring < 0 || pipe(ends)) { perror("io_uring_setup"); exit(1); }
  char *queue = mmap(0, params.sq_off.array + sizeof(unsigned), shared, MAP_SHARED, ring, IORING_OFF_SQ_RING);
  struct io_uring_sqe *entry = mmap(0, sizeof *entry, shared, MAP_SHARED, ring, IORING_OFF_SQES);
  *entry = (struct io_uring_sqe){.opcode = IORING_OP_POLL_ADD, .fd = ends[0], .poll_events = POLLIN};
  *(unsigned *)(queue + params.sq_off.array) = 0;
  __atomic_store_n((unsigned *)(queue + params.sq_off.tail), 1, __ATOMIC_RELEASE);
  prctl(PR_SET_NAME, "ring");
  for (int submit = 1;; submit = 0) syscall(SYS_io_uring_enter, ring, submit, 1, IORING_ENTER_GETEVENTS, 0, 0);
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
  if (!strcmp(mode, "leak")) /* by this many KiB a second */
    for (prctl(PR_SET_NAME, "leaker");; sleep(1)) touched(number << 10);
  if (!strcmp(mode, "warm")) /* towards this many MiB, ever more slowly */
    for (long left = (long)number << 20; left > 1 << 16; left -= left / 45, sleep(1)) touched(left / 45);
  if (!strcmp(mode, "saw")) /* saw MIB SECONDS: a heap that fills, and is collected */
    for (int seconds = atoi(argv[3]);;) {
      char *blocks[seconds];
      long step = ((long)number << 20) / seconds;
      for (int i = 0; i < seconds; i++, sleep(1)) blocks[i] = touched(step);
      for (int i = 0; i < seconds; i++) munmap(blocks[i], step);
    }
  if (!strcmp(mode, "read")) /* read PATH: again and again, at 4 MiB a second */
    for (int file = open(argv[2], O_RDONLY); file >= 0; usleep(250000)) {
      static char block[1 << 20];
      if (read(file, block, sizeof block) <= 0) lseek(file, 0, SEEK_SET);
    }
  if (!strcmp(mode, "files")) { /* leaks descriptors up to this limit */
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){number, number});
    while (open("/dev/null", O_RDONLY) >= 0) usleep(20000);
  }
  if (!strcmp(mode, "crowd")) start(number, spin, "hog"); /* this many threads spin */
  if (!strcmp(mode, "write")) { /* write PATH [microseconds between writes] */
    int file = open(argv[2], O_WRONLY | O_CREAT, 0644);
    while (pwrite(file, "x", 1, 0) == 1 && !fsync(file)) usleep(argc > 3 ? atoi(argv[3]) : 200000);
    return 1;
  }
  if (!strcmp(mode, "hold")) memset(held = malloc((long)number << 20), 1, (long)number << 20); /* this many MiB */
  if (!strcmp(mode, "uring")) wait_in_io_uring();
  if (!strcmp(mode, "crash")) signal(SIGTERM, crash);
  if (!strcmp(mode, "linger")) start(3, idle, 0), start(1, open_alone, argv[2]); /* linger PATH */
  if (!strcmp(mode, "trace")) /* stops a process, and holds it even at its exit */
    if (ptrace(PTRACE_SEIZE, number, 0, PTRACE_O_TRACEEXIT) || ptrace(PTRACE_INTERRUPT, number, 0, 0)) return 1;
  idle(0);
}
