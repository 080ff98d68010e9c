/* Reads the name of a wait on each line, waits so in a thread, and prints its result and whether it took its time.
   Untimed waits end at the line "wake". It catches a signal that nobody sends, so no wait may fail with EINTR. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MILLISECONDS = 60, HOUR = 3600 * 1000 };

static int sockets[2], poller;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void ignore(int signal) {
    (void)signal;
}

/* Relies on the kernel to leave the timeout in its register, as a loop around an inlined system call may. */
static long inline_epoll_wait(struct epoll_event *event) {
    register long timeout __asm__("r10") = HOUR;
    long result = SYS_epoll_wait;
    __asm__ volatile("syscall" : "+a"(result), "+r"(timeout) : "D"(poller), "S"(event), "d"(1) : "rcx", "r11", "memory");
    return timeout == HOUR ? result : 100;
}

static void *wait_as(void *name) {
    struct timespec length = {0, MILLISECONDS * 1000000}, left;
    long start = now(), end = start + length.tv_nsec, result = 0;
    struct timespec until = {end / 1000000000, end % 1000000000};
    struct epoll_event event;
    sigset_t none;
    int word = 0;
    sigemptyset(&none);
#define ON(kind) else if (strcmp(name, kind "\n") == 0) result =
    if (!name) abort();
    ON("nanosleep") syscall(SYS_nanosleep, &length, NULL);
    ON("clock_nanosleep") nanosleep(&length, &left);
    ON("poll") poll(NULL, 0, MILLISECONDS);
    ON("futex") syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &length);
    ON("futex-until") syscall(SYS_futex, &word, FUTEX_WAIT_BITSET_PRIVATE, 0, &until, NULL, -1);
    ON("epoll") epoll_wait(poller, &event, 1, MILLISECONDS);
    ON("sigtimedwait") sigtimedwait(&none, NULL, &length);
    ON("epoll-untimed") epoll_wait(poller, &event, 1, -1) + read(sockets[0], &word, 1);
    ON("epoll-hour") epoll_wait(poller, &event, 1, HOUR) + read(sockets[0], &word, 1);
    ON("epoll-hour-inline") inline_epoll_wait(&event) + read(sockets[0], &word, 1);
    ON("socket") read(sockets[0], &word, 1);
    else abort();
    printf("%ld %s\n", result < 0 ? -errno : result, now() >= end ? "whole" : "short");
    free(name);
    return NULL;
}

int main(void) {
    char line[32];
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    signal(SIGUSR1, ignore);
    setvbuf(stdout, NULL, _IOLBF, 0);
    socketpair(AF_UNIX, SOCK_STREAM, 0, sockets);
    setsockopt(sockets[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){3600, 0}, sizeof(struct timeval));
    poller = epoll_create1(0);
    epoll_ctl(poller, EPOLL_CTL_ADD, sockets[0], &(struct epoll_event){.events = EPOLLIN});
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        pthread_t thread;
        if (strcmp(line, "wake\n") == 0 ? write(sockets[1], "", 1) != 1
                                        : pthread_create(&thread, NULL, wait_as, strdup(line)) || pthread_detach(thread))
            abort();
    }
}
