/* Waits for lines on a stack that ends where its pointer is, just above another's data. After each line it prints how
   many bytes of that data have changed, and its signal mask. */
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <wchar.h>

static _Alignas(16) char neighbour[128 << 10];

/* Needs far more stack than a coroutine has. */
static void deep(long depth) {
    volatile char frame[1024];
    frame[0] = 0;
    if (depth > 0) deep(depth - 1);
    else syscall(SYS_getpid), errno = EDOM;
    frame[1] = frame[0];
}

static long read_with_no_stack(char *byte) {
    long result = SYS_read;
    __asm__ volatile("xchg %%rsp, %%rbx; syscall; xchg %%rsp, %%rbx"
                     : "+a"(result)
                     : "b"(neighbour + sizeof neighbour), "D"(0L), "S"(byte), "d"(1L)
                     : "rcx", "r11", "memory");
    return result;
}

int main(void) {
    char byte;
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    setvbuf(stdout, NULL, _IOLBF, 0);
    memset(neighbour, 0x55, sizeof neighbour);
    printf("ready\n%p %p %p\n", (void *)deep, (void *)__errno_location, (void *)wmemcpy);
    while (errno = 0, read_with_no_stack(&byte) == 1) {
        unsigned long changed = 0, mask = 0;
        for (size_t i = 0; i < sizeof neighbour; i++) changed += neighbour[i] != 0x55;
        syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, &mask, sizeof mask);
        printf("%lu %lx %d\n", changed, mask, errno);
    }
}
