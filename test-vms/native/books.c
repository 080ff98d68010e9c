/* A program that keeps its own books of what it allocates. It obeys one order a line, and answers each with one line. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wuse-after-free"
#define OWN_FRAME __attribute__((noipa, optimize("no-optimize-sibling-calls")))
#define MIB (1L << 20)
enum { THREADS = 8, SLOTS = 4096, MOST_KEPT = 1 << 21 };

static void *kept[MOST_KEPT];
static long kept_count;

static uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 33;
}

static void run_threads(int count, void *(*work)(void *), long argument) {
    pthread_t threads[THREADS];
    for (int i = 0; i < count; i++) pthread_create(&threads[i], NULL, work, (void *)(argument * THREADS + i));
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

OWN_FRAME static void *leak_one(size_t size) { return malloc(size); /* the leak */ }

OWN_FRAME static void leak(long count, size_t size, int touch) {
    while (count-- > 0) kept[kept_count++] = memset(leak_one(size), 1, touch ? size : 0);
}

static void *leak_in_thread(void *argument) {
    leak((long)argument / THREADS, 1000, 1);
    return NULL;
}

/* Frees all the kept blocks but every `step`th, or all if it is zero. */
static void thin(long step) {
    long left = 0;
    for (long i = 0; i < kept_count; i++) {
        if (step && i % step == step - 1) kept[left++] = kept[i];
        else free(kept[i]);
    }
    kept_count = left;
}

/* Blocks that any thread may free. Each begins with its size. */
static size_t *_Atomic slots[SLOTS];

OWN_FRAME static size_t *trade_one(size_t *old, uint64_t choice) {
    size_t size = 16 * (1 + choice / 8 % (choice % 1000 ? 40 : 20000));
    void *block = NULL;
    switch (choice % 8) {
    case 0: block = realloc(old, size), old = NULL; break;
    case 1: block = calloc(size / 16, 16); break;
    case 2: block = aligned_alloc(16, size); break;
    case 3: block = memalign(128, size); break;
    case 4: if (posix_memalign(&block, 64, size)) abort(); break;
    case 5: block = reallocarray(old, size / 16, 16), old = NULL; break;
    case 6: if (old && choice % 100 < 10 && !(block = realloc(old, PTRDIFF_MAX))) return old; /* fall through */
    default: block = malloc(size);
    }
    free(old);
    *(size_t *)block = size;
    return block;
}

static void *trade(void *argument) {
    uint64_t state = (uint64_t)argument;
    for (long round = (long)argument / THREADS; round > 0; round--) {
        size_t *old = atomic_exchange(&slots[next_random(&state) % SLOTS], NULL);
        size_t *fresh = trade_one(old, next_random(&state));
        free(atomic_exchange(&slots[next_random(&state) % SLOTS], fresh));
    }
    return NULL;
}

/* Stacks 14 deep, in 256 shapes, over 1,000 live blocks that are mostly small. */
#define LEVEL(name, next)                                                               \
    OWN_FRAME static void *name(size_t size, unsigned path) {                           \
        if (path & 1) return (char *)next(size, path >> 1) + 1;                         \
        return (char *)next(size + 1, path >> 1) + 1;                                   \
    }
OWN_FRAME static void *level0(size_t size, unsigned path) { return (char *)malloc(size + path) - 9; }
LEVEL(level1, level0) LEVEL(level2, level1) LEVEL(level3, level2) LEVEL(level4, level3) LEVEL(level5, level4)
LEVEL(level6, level5) LEVEL(level7, level6) LEVEL(level8, level7) LEVEL(level9, level8)

static void pairs(long count) {
    static void *live[1000];
    static uint64_t state;
    while (count-- > 0) {
        uint64_t choice = next_random(&state);
        void **slot = &live[next_random(&state) % 1000];
        free(*slot);
        *slot = level9(16 + (choice >> 12) % (choice % 5 ? 112 : 4080), (choice >> 4) % 256);
    }
}

static volatile sig_atomic_t calm;
static void on_calm(int signal) { calm = signal; }

/* Allocates flat out until SIGUSR1, and ends the program if its registers, red zone or errno ever change by themselves. */
static void spin(void) {
    calm = 0;
    puts("spinning");
    for (uint64_t round = 1; !calm; round++) {
        pairs(8);
        errno = (int)(round % 100);
        uint64_t seen, below, turns = 16;
        __asm__ volatile("movq %3, %%xmm9; mov %3, -120(%%rsp); 1: dec %2; jnz 1b; movq %%xmm9, %0; mov -120(%%rsp), %1"
                         : "=&r"(seen), "=&r"(below), "+&r"(turns) : "r"(round) : "xmm9", "memory");
        if (seen != round || below != round || errno != (int)(round % 100)) abort();
    }
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    puts(sigisemptyset(&blocked) ? "calm" : "signals are blocked");
}

static void *churn(void *argument) {
    for (void *live[64] = {0};;) {
        void **slot = &live[next_random((uint64_t *)&argument) % 64];
        free(*slot);
        *slot = malloc(16 + (uintptr_t)argument % 5000);
    }
    return NULL;
}

OWN_FRAME static char *reserve(size_t size) { return mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

/* Leaves 58 MiB reserved, of which 15 are committed. */
static void regions(void) {
    char *start = reserve(64 * MIB), *moved = reserve(MIB);
    mprotect(start, 16 * MIB, PROT_READ | PROT_WRITE);
    mmap(start + 32 * MIB, 4 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    mmap(start + 2 * MIB, MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    munmap(start + 12 * MIB, 8 * MIB);
    mremap(moved, MIB, 2 * MIB, MREMAP_MAYMOVE);
    memset(start, 1, MIB);
}

/* Ends the program for one system call, and allows all others. */
static void forbid(int call) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps});
}

/* Overwrites words among malloc's chunks, heap headers and main arena. The program must not allocate afterwards. */
static void scribble(uint64_t state) {
    static uintptr_t *places[3];
    if (!places[0]) {
        places[0] = kept[0];
        places[1] = (uintptr_t *)((uintptr_t)kept[kept_count - 1] & -(64 * MIB));
        /* A free chunk is linked to a bin of the main arena. */
        uintptr_t *volatile large = malloc(5000);
        kept[0] = malloc(5000);
        free(large);
        places[2] = (uintptr_t *)large[1] - 12;
    }
    for (int i = 0; i < 6; i++) {
        uint64_t which = next_random(&state) % 3, noise = next_random(&state) << 33 ^ next_random(&state);
        uintptr_t *word = places[which] + next_random(&state) % (which == 0 ? 20000 : noise % 2 ? 275 : 20);
        *word = noise % 3 == 0 ? noise : noise % 3 == 1 ? *word ^ 1ul << noise % 64 : (uintptr_t)(word - noise % 8);
    }
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* False for an order that has printed its own answer. */
static int obey(const char *program, const char *line) {
    long count, size;
    char text[512];
    if (sscanf(line, "leak %ld %ld", &count, &size) == 2) leak(count, size, 1);
    else if (sscanf(line, "leak-untouched %ld %ld", &count, &size) == 2) leak(count, size, 0);
    else if (sscanf(line, "leak-in-threads %ld %ld", &count, &size) == 2) while (count--) run_threads(1, leak_in_thread, size);
    else if (sscanf(line, "thin %ld", &count) == 1) thin(count);
    else if (sscanf(line, "scribble %ld", &count) == 1) scribble(count);
    else if (sscanf(line, "forbid %ld", &count) == 1) forbid(count);
    else if (sscanf(line, "churn %ld", &count) == 1) for (pthread_t thread; count--;) pthread_create(&thread, NULL, churn, (void *)count);
    else if (!strcmp(line, "regions")) regions();
    else if (!strcmp(line, "exec")) execl(program, program, "1", "2", "3", "4", "5", "6", "7", NULL);
    else if (!strcmp(line, "abort")) raise(SIGKILL);
    else if (!strcmp(line, "spin")) return spin(), 0;
    else if (sscanf(line, "block %ld", &count) == 1) return printf("%p\n", kept[count]), 0;
    else if (sscanf(line, "variable %511s", text) == 1) return puts(getenv(text) ? getenv(text) : "unset"), 0;
    else if (!strcmp(line, "fork")) {
        pid_t child = fork();
        if (child == 0) thin(0), leak(50000, 333, 1), exit(0);
        int status;
        return waitpid(child, &status, 0), printf("%d\n", status), 0;
    } else if (sscanf(line, "trade %ld", &count) == 1) {
        run_threads(THREADS, trade, count);
        count = size = 0;
        for (int i = 0; i < SLOTS; i++) if (slots[i]) count++, size += *slots[i];
        return printf("%ld %ld\n", size, count), 0;
    } else if (sscanf(line, "pairs %ld", &count) == 1) {
        double start = seconds();
        return pairs(count), printf("%.4g\n", (seconds() - start) / count), 0;
    } else if (!strcmp(line, "mallinfo")) {
        struct mallinfo2 info = mallinfo2();
        return printf("%zu %zu %zu\n", info.uordblks + info.hblkhd, info.fordblks, info.hblkhd), 0;
#ifndef STATIC
    } else if (sscanf(line, "plugin %511s %ld", text, &count) == 2) {
        void *library = dlopen(text, RTLD_LAZY);
        ((void (*)(long))dlsym(library, "plugin"))(count);
        dlclose(library);
#endif
    } else abort();
    return 1;
}

int main(int count, char **arguments) {
    static char input[4096], output[4096], line[1024];
    setvbuf(stdin, input, _IOFBF, sizeof input);
    setvbuf(stdout, output, _IOLBF, sizeof output);
    signal(SIGUSR1, on_calm);
    printf("ready %d\n", count);
    while (fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = 0;
        if (obey(arguments[0], line)) puts("done");
    }
    return 0;
}
