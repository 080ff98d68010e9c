/* A program that blocks before its entry point: preloaded, this prints its process id and waits. */
#include <stdio.h>
#include <unistd.h>

__attribute__((constructor)) static void block(void) {
    printf("blocked %d\n", getpid());
    fflush(stdout);
    for (;;) pause();
}
