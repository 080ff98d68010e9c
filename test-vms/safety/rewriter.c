// Writes to each page of 256 MB over and over, and answers each line with whether no write was lost.
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>

enum { PAGE = 4096, PAGES = 1 << 16 };

static atomic_bool has_lost;

static void *rewrite(void *memory) {
    volatile unsigned char *bytes = memory;
    for (unsigned char round = 0;; round++) {
        for (long page = 0; page < PAGES; page++) {
            if (bytes[page * PAGE + page % 64 * 64]++ != round) {
                has_lost = 1;
            }
        }
    }
    return NULL;
}

int main(void) {
    void *memory =
        mmap(NULL, (size_t)PAGE * PAGES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    pthread_t thread;
    if (memory == MAP_FAILED || pthread_create(&thread, NULL, rewrite, memory) != 0) {
        return 1;
    }
    setlinebuf(stdout);
    puts("ready");
    for (char line[80]; fgets(line, sizeof line, stdin);) {
        puts(has_lost ? "lost" : "whole");
    }
    return 0;
}
