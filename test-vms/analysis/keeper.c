/* Preloaded into a VM, it plays a native binding that forgets that objects move.
 *
 * Its thread reads an address from the pipe named by $KEEPER_PIPE, and keeps it in a global, a malloc block, a stack
 * frame and a register. It prints its thread id and the first three places. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static void *volatile kept_globally[2];

__attribute__((noipa)) static void keep_in_register(void *object) {
    for (;;) syscall(SYS_pause, object);
}

__attribute__((noipa)) static void keep_on_stack(void *object) {
    void *volatile local = object;
    void *volatile *block = calloc(5, sizeof *block);
    kept_globally[1] = block[3] = object;
    printf("kept %d %p %p %p\n", gettid(), (void *)&kept_globally[1], (void *)block, (void *)&local);
    fflush(stdout);
    keep_in_register(local);
    local = NULL;
}

static void *keep(void *path) {
    FILE *pipe = fopen(path, "r");
    void *object;
    if (pipe && fscanf(pipe, "%p", &object) == 1) keep_on_stack(object);
    return NULL;
}

__attribute__((constructor)) static void start(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, keep, getenv("KEEPER_PIPE"));
}
