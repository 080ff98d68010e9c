/* Changes its memory in every way that it can, until its input ends. It moves money between accounts that are spread
   over many pages, and prints where they are. Their sum is zero, but for one transfer that may be half made.
   With `huge`, the accounts are in huge pages. With `revert`, it does little but drop its changes to a file's pages
   and make them again. Each line of input is answered with the sum. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { PAGE = 4096, ACCOUNTS = 1024, STRIDE = PAGE / sizeof(long), AREAS = 8, AREA = 16 * PAGE, HUGE = 2 << 20 };

static volatile long *accounts;
static int noise;
static pthread_mutex_t bank = PTHREAD_MUTEX_INITIALIZER;
static _Alignas(PAGE) char from_file[4 * PAGE] = {1, [PAGE] = 2, [2 * PAGE] = 3, [3 * PAGE] = 4};

static void *checked(void *mapped) {
    if (mapped == MAP_FAILED) abort();
    return mapped;
}

static char *map(void *place, size_t length, int flags) {
    return checked(mmap(place, length, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS | (place ? MAP_FIXED : 0), -1, 0));
}

static void *transfer(void *unused) {
    for (unsigned seed = 1;; usleep(200)) {
        pthread_mutex_lock(&bank);
        for (int i = 0; i < 20; i++) {
            accounts[rand_r(&seed) % ACCOUNTS * STRIDE] += 1000;
            accounts[rand_r(&seed) % ACCOUNTS * STRIDE] -= 1000;
        }
        pthread_mutex_unlock(&bank);
    }
    return unused;
}

static void *remap(void *unused) {
    char *areas[AREAS], *shared = map(NULL, AREA, MAP_SHARED), *grown = NULL;
    for (int i = 0; i < AREAS; i++) areas[i] = map(NULL, AREA, MAP_PRIVATE);
    for (unsigned seed = 2, round = 0;; round++, usleep(200)) {
        char **area = &areas[rand_r(&seed) % AREAS], *page = *area + rand_r(&seed) % (AREA / PAGE) * PAGE;
        char *file_page = from_file + rand_r(&seed) % 4 * PAGE;
        switch (rand_r(&seed) % 12) {
        case 0: munmap(*area, AREA), *area = map(NULL, AREA, MAP_PRIVATE); break;
        case 1: map(*area, AREA, MAP_PRIVATE); break;
        case 2: madvise(page, PAGE, MADV_DONTNEED); break;
        case 3: *area = checked(mremap(*area, AREA, AREA, MREMAP_MAYMOVE | MREMAP_FIXED, map(NULL, AREA, MAP_PRIVATE))); break;
        case 4: mprotect(*area, AREA, PROT_NONE), usleep(100), mprotect(*area, AREA, PROT_READ | PROT_WRITE); break;
        case 5: if (read(noise, page, 64) != 64) abort(); break;
        case 6: madvise(file_page, PAGE, MADV_DONTNEED); break;
        case 7: file_page[9] = (char)round; break;
        case 8: shared[round % AREA] = *(volatile char *)page + *(volatile char *)file_page; break;
        case 9: memset(grown = realloc(grown, round % 512 * PAGE + 64), (int)round, 64); break;
        default: memset(*area, (int)round, AREA);
        }
    }
    return unused;
}

static void *revert(void *unused) {
    int file = fileno(tmpfile());
    if (ftruncate(file, 1536 * PAGE)) abort();
    volatile char *pages = checked(mmap(NULL, 1536 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0));
    for (unsigned round = 0;; round++) {
        volatile char *page = pages + round % 1536 * PAGE;
        madvise((void *)page, PAGE, MADV_DONTNEED);
        *page = 1;
        for (volatile int wait = 0; wait < 1000; wait++) {}
    }
    return unused;
}

int main(int count, char **arguments) {
    const char *mode = count > 1 ? arguments[1] : "";
    pthread_t thread;
    char line[16];
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    setvbuf(stdout, NULL, _IOLBF, 0);
    accounts = (long *)(((unsigned long)map(NULL, ACCOUNTS * PAGE + HUGE, MAP_PRIVATE) + HUGE - 1) & -(long)HUGE);
    madvise((void *)accounts, ACCOUNTS * PAGE, strcmp(mode, "huge") ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
    memset((void *)accounts, 0, ACCOUNTS * PAGE);
    noise = open("/dev/urandom", O_RDONLY);
    if (pthread_create(&thread, NULL, transfer, NULL)) abort();
    if (pthread_create(&thread, NULL, strcmp(mode, "revert") ? remap : revert, NULL)) abort();
    printf("ready\n%p %#x\n", (void *)accounts, ACCOUNTS);
    while (fgets(line, sizeof line, stdin)) {
        long sum = 0;
        pthread_mutex_lock(&bank);
        for (int i = 0; i < ACCOUNTS; i++) sum += accounts[i * STRIDE];
        pthread_mutex_unlock(&bank);
        printf("%ld\n", sum);
    }
}
