/* A process that does, on request, what makes tracers go wrong. It reads one order a line, and answers with one line. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, PAGES = 600, MAX_THREADS = 64 };

static atomic_long calls, handled, received, disorder, churned;
static volatile long cell;
static char **arguments;
static int gate[2];

#define PROBE(name) \
    __attribute__((noipa)) long name(long value) { return value + atomic_fetch_add(&calls, 1) * 0; }
PROBE(probe0) PROBE(probe1) PROBE(probe2) PROBE(probe3) PROBE(probe4) PROBE(probe5)
static long (*const probes[])(long) = {probe0, probe1, probe2, probe3, probe4, probe5};

static pthread_t start(void *(*body)(void *), long argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, body, (void *)argument) != 0) abort();
    return thread;
}

/* Calls every probe, and writes the cell, so many times. */
static void *work(void *times) {
    for (long round = 1; round <= (long)times; round++) {
        for (size_t i = 0; i < sizeof probes / sizeof *probes; i++)
            if (probes[i](round) != round) abort();
        cell = round;
    }
    return NULL;
}

static void block_all(int how) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(how, &all, NULL);
}

static void *work_blocked(void *times) {
    block_all(SIG_BLOCK);
    work(times);
    block_all(SIG_UNBLOCK);
    return NULL;
}

static void in_threads(void *(*body)(void *), long count, long argument) {
    pthread_t threads[MAX_THREADS];
    for (long i = 0; i < count; i++) threads[i] = start(body, argument);
    for (long i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

/* Each thread starts its successor and ends. */
static void *churn(void *unused) {
    churned++;
    pthread_detach(start(churn, 0));
    return unused;
}

static void *idle(void *unused) {
    while (pause()) {}
    return unused;
}

static void count_signal(int signal) { handled += signal != 0; }

static void work_in_handler(int signal) { work((void *)(long)(signal != 0)); }

static void receive(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)context;
    disorder += info->si_value.sival_int != received++;
}

static pthread_t storm_target;
static atomic_int storm_is_over;

/* Sends numbered real-time signals, and ordinary ones that overtake them. */
static void *storm(void *count) {
    for (int sent = 0; sent < (long)count; sent++) {
        while (pthread_sigqueue(storm_target, SIGRTMIN + 3, (union sigval){.sival_int = sent}) != 0) sched_yield();
        pthread_kill(storm_target, SIGUSR1);
        if (sent % 4 == 0) usleep(50);
    }
    storm_is_over = 1;
    return NULL;
}

static void weather_storm(long count) {
    sigaction(SIGRTMIN + 3, &(struct sigaction){.sa_sigaction = receive, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL);
    signal(SIGUSR1, count_signal);
    storm_target = pthread_self();
    received = storm_is_over = 0;
    long rounds = 0;
    pthread_t sender = start(storm, count);
    for (; !storm_is_over; rounds++) work((void *)1);
    pthread_join(sender, NULL);
    sched_yield();
    printf("%ld %ld %ld\n", received, disorder, rounds);
}

static void *vfork_until_opened(void *unused) {
    pthread_setname_np(pthread_self(), "vforker");
    pid_t child = vfork();
    if (child == 0) {
        char byte;
        close(gate[1]);
        _exit(write(STDOUT_FILENO, "stuck\n", 6) < 0 || read(gate[0], &byte, 1) < 0);
    }
    waitpid(child, NULL, 0);
    return unused;
}

static void work_in_child(int shares_memory) {
    pid_t child = shares_memory ? vfork() : fork();
    if (child == 0) _exit((int)probe0(7));
    int status;
    waitpid(child, &status, 0);
    printf("%d\n", WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status));
}

static void *exec_self(void *delay) {
    usleep((useconds_t)(long)delay);
    execv(arguments[0], arguments);
    abort();
}

static void *serve(void *unused) {
    char line[128];
    while (fgets(line, sizeof line, stdin)) {
        char order[32] = "";
        long first = 0, second = 0;
        unsigned long mask = -1ul;
        sscanf(line, "%31s %ld %ld", order, &first, &second);
#define ON(word) else if (strcmp(order, word) == 0)
        if (!*order) continue;
        ON("work") work((void *)first), puts("ok");
        ON("work-blocked") work_blocked((void *)first), puts("ok");
        ON("work-in-handler") {
            struct sigaction action = {.sa_handler = work_in_handler};
            sigfillset(&action.sa_mask);
            sigaction(SIGUSR2, &action, NULL), raise(SIGUSR2), puts("ok");
        }
        ON("threads") in_threads(work, first, second), puts("ok");
        ON("threads-blocked") in_threads(work_blocked, first, second), puts("ok");
        ON("idle") {
            while (first--) start(idle, 0);
            puts("ok");
        }
        ON("churn") {
            while (first--) pthread_detach(start(churn, 0));
            puts("ok");
        }
        ON("churned") printf("%ld\n", churned);
        ON("block") syscall(SYS_rt_sigprocmask, SIG_BLOCK, &mask, NULL, sizeof mask), puts("ok");
        ON("mask") syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, &mask, sizeof mask), printf("%lx\n", mask);
        ON("pending") syscall(SYS_rt_sigpending, &mask, sizeof mask), printf("%lx\n", mask);
        ON("catch") signal(SIGURG, count_signal), signal(SIGWINCH, count_signal), signal(SIGCHLD, count_signal), puts("ok");
        ON("raise") raise((int)first), puts("ok");
        ON("undumpable") prctl(PR_SET_DUMPABLE, 0), puts("ok");
        ON("peek") printf("%ld\n", *(long *)first);
        ON("handled") printf("%ld\n", handled);
        ON("storm") weather_storm(first);
        ON("leave") start(serve, 0), puts("ok"), pthread_exit(NULL);
        ON("stick") pthread_detach(start(vfork_until_opened, 0));
        ON("unstick") close(gate[1]), puts("ok");
        ON("fork") work_in_child(0);
        ON("vfork") work_in_child(1);
        ON("exec") exec_self(0);
        ON("thread-exec") pthread_join(start(exec_self, first), NULL);
        ON("exit") exit((int)first);
        else abort();
    }
    exit(0);
    return unused;
}

int main(int count, char **given) {
    (void)count;
    arguments = given;
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    setvbuf(stdout, NULL, _IOLBF, 0);
    /* Each word holds its own address, and the last page is missing. */
    char **words = mmap(NULL, (PAGES + 1) * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (words == MAP_FAILED || pipe(gate) != 0) return errno;
    for (size_t i = 0; i < PAGES * PAGE / sizeof *words; i++) words[i] = (char *)&words[i];
    mprotect((char *)words + PAGES * PAGE, PAGE, PROT_NONE);
    printf("ready %p %p", (void *)words, (void *)&cell);
    for (size_t i = 0; i < sizeof probes / sizeof *probes; i++) printf(" %p", (void *)probes[i]);
    puts("");
    serve(NULL);
}
