/* Takes SIGTERM with no handler, as an init does, and goes on. With the argument `block` it never takes it. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

int main(int argc, char **argv) {
    const char *how = argc > 1 ? argv[1] : "sigwait";
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    sigprocmask(SIG_BLOCK, &set, NULL);
    int fd = signalfd(-1, &set, 0), number;
    struct signalfd_siginfo info;
    puts("ready");
    fflush(stdout);
    for (;;) {
        if (!strcmp(how, "block"))
            pause();
        else if (!strcmp(how, "sigwait"))
            sigwait(&set, &number);
        else if (read(fd, &info, sizeof info) < 0)
            return 1;
    }
}
