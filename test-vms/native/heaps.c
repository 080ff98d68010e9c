/* Fills whichever malloc it runs under, and reports that allocator's own statistics. It obeys one order a line, and
   answers each with one line. It builds with glibc and with musl. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_KEPT = 1 << 21, MOST_THREADS = 8 };

static void **kept;
static long kept_count, freed_count;
static void *(*allocate)(size_t) = malloc;
static void *freed[16];

static void keep(long count, size_t size) {
    while (count-- > 0) kept[kept_count++] = memset(allocate(size), 1, size);
}

/* Frees every `step`th kept block. */
static void thin(long step) {
    long left = 0;
    for (long i = 0; i < kept_count; i++) {
        if (i % step) kept[left++] = kept[i];
        else free(freed[freed_count++ % 16] = kept[i]);
    }
    while (kept_count > left) kept[--kept_count] = NULL;
}

/* Blocks that the program forgets: lists, of which only the first block has no pointer to it. */
__attribute__((noipa)) static void lose(long lists, long length, size_t size) {
    while (lists-- > 0) {
        void *volatile head = NULL;
        for (long i = 0; i < length; i++) {
            void **block = calloc(1, size);
            block[2] = head;
            head = block;
        }
        head = NULL;
    }
}

/* Overwrites the pointers that earlier calls left below the stack pointer. */
__attribute__((noipa)) static void clear_stack(void) {
    char area[1 << 16];
    explicit_bzero(area, sizeof area);
}

static void *look_up(const char *name) {
#ifdef STATIC
    return (void)name, NULL;
#else
    return dlsym(RTLD_DEFAULT, name);
#endif
}

static void *heaps[MOST_THREADS + 1];
static int heap_count;

static void note_heap(void) {
    void *(*get_default)(void) = look_up("mi_heap_get_default");
    if (get_default) heaps[heap_count++] = get_default();
}

/* mimalloc's `mi_heap_area_t`. */
struct area { void *blocks; size_t reserved, committed, used, block_size, full_block_size; };

static bool add_block(void *heap, const struct area *area, void *block, size_t size, size_t *sum) {
    (void)heap, (void)area;
    return *sum += block ? size : 0, true;
}

/* The bytes in use by the allocator's own count. musl has none, so there it is the sum of the kept blocks' sizes. */
static size_t in_use(void) {
    int (*mallctl)(const char *, void *, size_t *, void *, size_t) = look_up("mallctl");
    int (*property)(const char *, size_t *) = look_up("MallocExtension_GetNumericProperty");
    bool (*visit)(void *, bool, void *, void *) = look_up("mi_heap_visit_blocks");
    size_t sum = 0, width = sizeof sum, epoch = 1;
    if (mallctl) {
        mallctl("epoch", NULL, NULL, &epoch, width);
        mallctl("stats.allocated", &sum, &width, NULL, 0);
    } else if (property) {
        property("generic.current_allocated_bytes", &sum);
    } else if (visit) {
        for (int i = 0; i < heap_count; i++) visit(heaps[i], true, add_block, &sum);
    } else {
#ifdef __GLIBC__
        sum = mallinfo2().uordblks + mallinfo2().hblkhd;
#else
        for (long i = 0; i < kept_count; i++) sum += malloc_usable_size(kept[i]);
#endif
    }
    return sum;
}

static void obey(const char *line);
static sem_t obeyed;

/* The thread stays, so that its cache does. */
static void *obey_and_stay(void *line) {
    note_heap();
    obey(line);
    sem_post(&obeyed);
    for (;;) pause();
    return NULL;
}

static void *churn(void *seed) {
    for (void *live[256] = {0};;) {
        seed = (void *)((uintptr_t)seed * 6364136223846793005u + 1442695040888963407u);
        void **slot = &live[(uintptr_t)seed >> 56];
        free(*slot);
        *slot = malloc(16 + ((uintptr_t)seed >> 33) % 500);
    }
    return NULL;
}

static void obey(const char *line) {
    long count, size, length;
    pthread_t thread;
    if (sscanf(line, "keep %ld %ld", &count, &size) == 2) keep(count, size), puts("done");
    else if (sscanf(line, "thin %ld", &count) == 1) thin(count), printf("%ld\n", kept_count);
    else if (sscanf(line, "lose %ld %ld %ld", &count, &length, &size) == 3) lose(count, length, size), clear_stack(), puts("done");
    else if (sscanf(line, "kept %ld", &count) == 1) printf("%p %zu\n", kept[count], malloc_usable_size(kept[count]));
    else if (sscanf(line, "freed %ld", &count) == 1) printf("%p\n", freed[count]);
    else if (!strcmp(line, "places")) printf("%p %p\n", (void *)&count, (void *)&kept_count);
    else if (!strcmp(line, "in-use")) printf("%zu\n", in_use());
    else if (!strcmp(line, "churn")) pthread_create(&thread, NULL, churn, NULL), puts("done");
    else if (!strncmp(line, "thread ", 7)) pthread_create(&thread, NULL, obey_and_stay, (void *)(line + 7)), sem_wait(&obeyed);
    else if (sscanf(line, "sbrk %ld", &size) == 1) memset(sbrk(size), 7, size), puts("done");
    else if (!strcmp(line, "block-break")) {
        void *page = (void *)(((uintptr_t)sbrk(0) + 4095) & -4096);
        puts(mmap(page, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == page ? "done" : "failed");
#if defined __GLIBC__ && !defined STATIC
    } else if (!strcmp(line, "second-libc")) {
        allocate = dlsym(dlmopen(LM_ID_NEWLM, "libc.so.6", RTLD_NOW), "malloc");
        puts(allocate && allocate != malloc ? "done" : "failed");
#endif
    } else abort();
}

int main(void) {
    static char input[4096], output[4096], line[256];
    static void *list[MOST_KEPT];
    kept = list;
    setvbuf(stdin, input, _IOFBF, sizeof input);
    setvbuf(stdout, output, _IOLBF, sizeof output);
    sem_init(&obeyed, 0, 0);
    note_heap();
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = 0;
        obey(line);
    }
    return 0;
}
