/* A program that would notice being tracked. It obeys one order a line, and answers each with one line. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define OWN_FRAME __attribute__((noipa, optimize("no-optimize-sibling-calls")))
#define ALLOW(call) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

static void (*volatile stored_free)(void *);
static void *(*volatile stored_malloc)(size_t), *(*second_malloc)(size_t);
static void *volatile kept;

OWN_FRAME static void leak(long count) {
    while (count--) kept = malloc(1000);
}

/* Keeps every second block, and frees the rest last so that no address is used twice. */
OWN_FRAME static void through_pointers(void) {
    void *blocks[200];
    for (int i = 0; i < 200; i++) blocks[i] = stored_malloc(1000);
    for (int i = 0; i < 200; i += 2) stored_free(blocks[i]);
}

/* glibc implements each of these with a call of malloc, or a jump to it. */
OWN_FRAME static void nested(long count) {
    static void *volatile none;
    while (count--) kept = realloc(none, 50000), kept = aligned_alloc(16, 50000);
}

OWN_FRAME static void in_second_libc(void) {
    for (int i = 0; i < 100; i++) kept = second_malloc(1000);
}

/* Allows only the system calls that this program makes from here on. */
static void confine(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ALLOW(read), ALLOW(write), ALLOW(brk), ALLOW(getrandom), ALLOW(exit_group),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_TSC, PR_TSC_SIGSEGV) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof steps / sizeof *steps, steps}))
        abort();
}

static sem_t interrupted, released;
static pthread_t stepper;

/* How the handler waits: "here", "deep", "nested" or "switched". */
static char place[16];
static char other_stack[1 << 18];
static ucontext_t handler, coroutine;

static void await_release(int signal) {
    (void)signal;
    sem_post(&interrupted);
    while (sem_wait(&released)) {}
}

__attribute__((noinline)) static void await_below(size_t bytes) {
    volatile char room[bytes];
    room[0] = 0;
    await_release(room[0]);
    room[0] = 1;
}

static void await_on_alternate_stack(void) {
    sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof other_stack}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = await_release, .sa_flags = SA_ONSTACK}, NULL);
    raise(SIGUSR1);
}

/* As a scheduler does that preempts its coroutines by a timer. */
static void await_in_coroutine(void) {
    signal(SIGVTALRM, await_release);
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = other_stack, .ss_size = sizeof other_stack};
    coroutine.uc_link = &handler;
    makecontext(&coroutine, (void (*)(void))await_release, 1, 0);
    swapcontext(&handler, &coroutine);
}

/* Single-steps until the thread is inside the first five bytes of malloc, and waits there. */
static void on_step(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if ((size_t)registers[REG_RIP] - (size_t)stored_malloc - 1 >= 4) return;
    registers[REG_EFL] &= ~0x100;
    if (!strcmp(place, "nested")) await_on_alternate_stack();
    else if (!strcmp(place, "switched")) await_in_coroutine();
    else await_below(strcmp(place, "deep") ? 1 : 1 << 20);
}

static void *step_into_malloc(void *unused) {
    (void)unused;
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_step, .sa_flags = SA_SIGINFO}, NULL);
    __asm__ volatile("pushf; orl $0x100, (%%rsp); popf" ::: "memory", "cc");
    return memset(stored_malloc(1000), 1, 1000);
}

static pthread_barrier_t barrier;

static void *leak_together(void *unused) {
    leak(300);
    pthread_barrier_wait(&barrier);
    leak(100);
    return unused;
}

static void crowd(long count) {
    pthread_t threads[count];
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 64 << 10);
    pthread_barrier_init(&barrier, NULL, (unsigned)count);
    for (long i = 0; i < count; i++) if (pthread_create(&threads[i], &small, leak_together, NULL)) abort();
    for (long i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

static const char *obey(const char *line) {
    long count;
    if (sscanf(line, "leak %ld", &count) == 1) leak(count);
    else if (sscanf(line, "nested %ld", &count) == 1) nested(count);
    else if (sscanf(line, "crowd %ld", &count) == 1) crowd(count);
    else if (!strcmp(line, "pointers")) through_pointers();
    else if (!strcmp(line, "confine")) confine();
    else if (!strcmp(line, "dlmopen")) second_malloc = (void *(*)(size_t))dlsym(dlmopen(LM_ID_NEWLM, "libc.so.6", RTLD_NOW), "malloc");
    else if (!strcmp(line, "second")) in_second_libc();
    else if (sscanf(line, "interrupt %15s", place) == 1) pthread_create(&stepper, NULL, step_into_malloc, NULL), sem_wait(&interrupted);
    else if (!strcmp(line, "return")) sem_post(&released), pthread_join(stepper, NULL);
    else if (!strcmp(line, "compare")) return stored_free == free && dlsym(RTLD_DEFAULT, "free") == (void *)stored_free ? "same" : "different";
    else if (sscanf(line, "fit %ld", &count) == 1) return free(kept = malloc((size_t)count << 20)), kept ? "fits" : "out of memory";
    else abort();
    return "done";
}

int main(void) {
    static char input[4096], output[4096], line[256];
    setvbuf(stdin, input, _IOFBF, sizeof input);
    setvbuf(stdout, output, _IOLBF, sizeof output);
    stored_free = free, stored_malloc = malloc;
    sem_init(&interrupted, 0, 0), sem_init(&released, 0, 0);
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = 0;
        puts(obey(line));
    }
    return 0;
}
