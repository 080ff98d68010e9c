/* Allocates on stacks that are not its threads' own. It obeys one letter a line, and answers each with one line. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#define OWN_FRAME __attribute__((noipa, optimize("no-optimize-sibling-calls")))
enum { PAGE = 4096, PAINT = 0x55, SMALL = 2048, DEPTH = 30 };

static void *volatile kept;

/* No call frame information says that the stack changes here, so an unwinder reads on above `top`. */
OWN_FRAME static void call_on(char *top, void (*function)(void)) {
    __asm__ volatile("mov %%rsp, %%rbx; mov %0, %%rsp; call *%1; mov %%rbx, %%rsp"
                     : "+D"(top), "+S"(function)
                     :
                     : "rbx", "rax", "rcx", "rdx", "r8", "r9", "r10", "r11", "memory");
}

OWN_FRAME static void descend(int depth) {
    volatile char frame[1000];
    frame[0] = (char)depth;
    if (frame[0] > 1) descend(depth - 1);
    else kept = malloc(1000);
}

OWN_FRAME static void called(void) { descend(DEPTH); }
OWN_FRAME static void switched_to(void) { descend(DEPTH); }

/* Each stack begins at the same address, and the next one is smaller. Nothing is mapped above it. */
static void on_shrinking_stacks(void) {
    char *start = mmap(NULL, 40 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int pages = 39; pages >= 10; pages--) {
        munmap(start + pages * PAGE, PAGE);
        call_on(start + pages * PAGE, called);
        static ucontext_t back, fiber;
        getcontext(&fiber);
        fiber.uc_stack = (stack_t){.ss_sp = start, .ss_size = (size_t)pages * PAGE};
        fiber.uc_link = &back;
        makecontext(&fiber, switched_to, 0);
        swapcontext(&back, &fiber);
    }
}

static char letter;

/* Waits for each order on a small stack, and allocates there until the order is not `a`. */
OWN_FRAME static void on_small_stack(void) {
    for (char end; write(1, "ready\n", 6) == 6 && read(0, &letter, 1) == 1 && read(0, &end, 1) == 1;) {
        if (letter != 'a') return;
        for (int i = 0; i < 5000; i++) kept = malloc(400);
    }
    _exit(0);
}

int main(void) {
    static char stacks[64 * SMALL] __attribute__((aligned(16)));
    kept = malloc(1);
    for (;;) {
        memset(stacks, PAINT, sizeof stacks);
        call_on(stacks + sizeof stacks, on_small_stack);
        size_t untouched = 0;
        while (stacks[untouched] == PAINT) untouched++;
        if (letter == 'f') on_shrinking_stacks();
        dprintf(1, "%zu\n", sizeof stacks - untouched);
    }
}
