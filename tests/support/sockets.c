// Faults of sockets, and their healthy twins, for tests/node/test_sockets.py.
//
//   sockets serve PORT      reads, answers and closes          sockets churn IP PORT    asks 20 times a second
//   sockets close PORT      closes each connection at once     sockets leak IP PORT     connects, and never closes
//   sockets keep PORT       accepts, and never closes          sockets hold IP PORT N   keeps N connections open
//   sockets stall PORT      listens, and never accepts         sockets knock IP PORT    connects with a timeout of 4 s
//   sockets deaf PORT       drops every packet, TCP and UDP    sockets talk IP PORT     writes to one connection
//   sockets vanish PORT     accepts, and then drops packets    sockets lookup IP glibc|musl
#include <arpa/inet.h>
#include <linux/filter.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static struct sockaddr_in address;
#define ADDRESS (struct sockaddr *)&address, sizeof address
#define MODE(name) (!strcmp(argv[1], name))

static int bound(int type) {
    int fd = socket(AF_INET, type, 0);
    if (bind(fd, ADDRESS)) {
        perror("bind");
        exit(1);
    }
    return fd;
}

static void deafen(int fd) {
    struct sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
    struct sock_fprog program = {1, &drop};
    if (setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program)) {  // for TCP it can take NET_ADMIN
        perror("SO_ATTACH_FILTER");
        exit(1);
    }
}

// -1 if there is no connection after 4 s.
static int connected(void) {
    struct timeval timeout = {4, 0};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    if (!connect(fd, ADDRESS)) return fd;
    close(fd);
    usleep(200000);
    return -1;
}

static void server(char **argv) {
    char byte;
    int fd = bound(SOCK_STREAM);
    listen(fd, MODE("stall") ? 2 : 1024);
    if (MODE("deaf")) {
        deafen(fd);
        deafen(bound(SOCK_DGRAM));
    }
    while (MODE("stall") || MODE("deaf")) pause();
    for (;;) {
        int client = accept(fd, NULL, NULL);
        if (MODE("serve") && read(client, &byte, 1) == 1) send(client, &byte, 1, 0);
        if (MODE("vanish")) deafen(client);
        if (MODE("serve") || MODE("close")) close(client);
    }
}

// As a resolver does it: a new socket, two queries, and a wait. musl does not connect the socket.
static void look_up(int connects) {
    struct pollfd answer = {socket(AF_INET, SOCK_DGRAM, 0), POLLIN, 0};
    if (connects) connect(answer.fd, ADDRESS);
    for (int query = 0; query < 2; query++) sendto(answer.fd, "query", 5, 0, ADDRESS);
    if (poll(&answer, 1, 5000)) sleep(1);
    close(answer.fd);
}

int main(int argc, char **argv) {
    signal(SIGPIPE, SIG_IGN);
    address.sin_family = AF_INET;
    address.sin_port = htons(MODE("lookup") ? 53 : atoi(argv[argc == 3 ? 2 : 3]));
    if (argc == 3) server(argv);
    inet_pton(AF_INET, argv[2], &address.sin_addr);
    while (MODE("lookup")) look_up(!strcmp(argv[3], "glibc"));
    for (int held = 0;; usleep(50000)) {
        char byte = 0;
        while (MODE("hold") && held == atoi(argv[4])) pause();
        int fd = connected();
        if (fd < 0) continue;
        held++;
        while (MODE("talk") && !sleep(1) && send(fd, &byte, 1, 0) == 1) continue;
        if (MODE("churn") && send(fd, &byte, 1, 0) == 1)
            while (read(fd, &byte, 1) > 0) continue;
        if (MODE("leak")) usleep(200000);
        if (!MODE("leak") && !MODE("hold")) close(fd);
    }
}
