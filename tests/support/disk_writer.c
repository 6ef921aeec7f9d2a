/* disk_writer MODE PATH RATE GATE: works at a steady pace for as long as the file GATE exists.
 *
 *   file, deleted, log   RATE KiB a second, to PATH, to PATH once it is unlinked, or to stdout
 *   inodes               RATE empty files a second, in the folder PATH
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int count, char **arguments) {
  if (count != 5) return 2;
  const char *mode = arguments[1], *path = arguments[2], *gate = arguments[4];
  int makes_files = !strcmp(mode, "inodes"), out = 1;
  static char line[8192];
  memset(line, 'x', sizeof line - 1);
  line[sizeof line - 1] = '\n';
  if (!makes_files && strcmp(mode, "log")) out = open(path, O_WRONLY | O_CREAT, 0600);
  if (!strcmp(mode, "deleted")) unlink(path);
  while (access(gate, F_OK)) sleep(1);
  double began = now(), per_second = atof(arguments[3]) / (makes_files ? 1 : 8);
  for (long done = 0; !access(gate, F_OK); usleep(250000))
    for (; done < (now() - began) * per_second; done++) {
      char name[512];
      snprintf(name, sizeof name, "%s/%ld", path, done);
      if (makes_files) close(open(name, O_WRONLY | O_CREAT, 0600));
      else if (write(out, line, sizeof line) < 0) pause();
    }
  pause();
}
