/* one_writer PATH: forty threads that sleep, and one named flusher that writes to PATH. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

static void *rest(void *unused) {
  for (;;) pause();
}

static void *flush(void *path) {
  prctl(PR_SET_NAME, "flusher");
  int file = open(path, O_WRONLY | O_CREAT, 0644);
  while (pwrite(file, "x", 1, 0) == 1) sleep(1);
  _exit(1);
}

int main(int argc, char **argv) {
  pthread_t thread;
  for (int i = 0; i <= 40; i++) pthread_create(&thread, 0, i == 25 ? flush : rest, argv[1]);
  rest(0);
}
