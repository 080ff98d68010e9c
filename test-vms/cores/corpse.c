/* A process with awkward stacks and memory, to take cores of.
 *
 * It prints `NAME ADDRESS` lines and then `ready`, once every thread is parked.
 * An argument is a number of extra pages to touch, with an untouched one after each.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#ifndef MOTTO
#define MOTTO "read-only bytes"
#endif
#define OPAQUE __attribute__((noipa))

enum { PAGE = 4096, ALTERNATE_STACK = 1 << 16 };

/* Far enough from the file's first page, which every core holds. */
static const struct {
    char padding[2 * PAGE];
    char text[32];
} motto = {{1}, MOTTO};
static char variable[32] = "as linked";
/* Relocated by the loader and then made read-only: the file has other bytes here. */
static char *const relocated[] = {variable};
static volatile int sink;

OPAQUE static void park(void) {
    while (sink >= 0) {
        pause();
    }
}

static inline __attribute__((always_inline)) void inlined(void) {
    park();
    sink++;
}

OPAQUE static void recurse(int depth) {
    volatile char room[depth + 1];
    room[0] = 1;
    if (depth > 0) {
        recurse(depth - 1);
    } else {
        inlined();
    }
    sink += room[0];
}

OPAQUE static void on_fault(int number) {
    park();
    sink += number;
}

OPAQUE static void *plain(void *unused) {
    recurse(3);
    return unused;
}

/* Faults inside the vdso, which writes the time through a bad pointer, and handles that on another stack. */
OPAQUE static void *in_vdso(void *unused) {
    stack_t alternate = {.ss_sp = malloc(ALTERNATE_STACK), .ss_size = ALTERNATE_STACK};
    sigaltstack(&alternate, NULL);
    struct timespec *volatile nowhere = (struct timespec *)8;
    clock_gettime(CLOCK_MONOTONIC_COARSE, nowhere);
    return unused;
}

OPAQUE static void *null_call(void *unused) {
    void (*volatile nothing)(void) = NULL;
    nothing();
    return sink ? unused : &variable;
}

static char *map(size_t length, int protection, int flags) {
    char *start = mmap(NULL, length, protection, flags | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
        abort();
    }
    return start;
}

OPAQUE static void *generated(void *unused) {
    /* push %rbp; mov %rsp,%rbp; call *%rdi; pop %rbp; ret */
    static const unsigned char code[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd7, 0x5d, 0xc3};
    char *page = map(PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE);
    memcpy(page, code, sizeof code);
    ((void (*)(void (*)(void)))page)(park);
    return sink ? unused : page;
}

struct start {
    void *(*body)(void *);
    _Atomic pid_t id;
};

OPAQUE static void *enter(void *argument) {
    struct start *start = argument;
    void *(*body)(void *) = start->body;
    start->id = gettid();
    sink += body(NULL) != NULL;
    return NULL;
}

/* Waits until a new thread is inside pause(2), which is system call 34. */
static void start(const char *name, void *(*body)(void *)) {
    struct start start = {body, 0};
    pthread_t thread;
    pthread_create(&thread, NULL, enter, &start);
    pthread_setname_np(thread, name);
    for (int call = -1; call != 34; usleep(100)) {
        char path[64];
        snprintf(path, sizeof path, "/proc/self/task/%d/syscall", start.id);
        FILE *file = fopen(path, "r");
        if (file) {
            call = fscanf(file, "%d", &call) == 1 ? call : -1;
            fclose(file);
        }
    }
    printf("%s %#x\n", name, start.id);
}

int main(int count, char **arguments) {
    struct sigaction action = {.sa_handler = on_fault, .sa_flags = SA_ONSTACK};
    sigaction(SIGSEGV, &action, NULL);
    start("plain", plain);
    start("in_vdso", in_vdso);
    start("null_call", null_call);
    start("generated", generated);

    const int writable = PROT_READ | PROT_WRITE;
    size_t scattered = count > 1 ? strtoul(arguments[1], NULL, 10) : 0;
    size_t length = (16 << 20) + 2 * PAGE * scattered;
    char *sparse = map(length, writable, MAP_PRIVATE);
    madvise(sparse, length, MADV_NOHUGEPAGE);
    for (uint64_t index = 0; index <= scattered; index++) {
        *(uint64_t *)(sparse + 2 * PAGE * index) = index + 1;
    }
    char *secret = strcpy(map(PAGE, writable, MAP_PRIVATE), "secret");
    madvise(secret, PAGE, MADV_DONTDUMP);
    char *shared = strcpy(map(PAGE, writable, MAP_SHARED), "shared");
    strcpy(variable, "as written");

    printf("motto %p\nvariable %p\nrelocated %p\n", (void *)motto.text, (void *)variable, (void *)relocated);
    printf("sparse %p\nsecret %p\nshared %p\nready\n", (void *)sparse, (void *)secret, (void *)shared);
    fflush(stdout);
    while (getchar() != EOF) {
    }
    return 0;
}
