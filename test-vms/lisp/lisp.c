/* A Lisp heap whose cells have no header: only the tag of a pointer says what it points to.
 *
 * The collector keeps no count and no phase, and its last step is inlined. Its roots are a stack, a tree of symbols, a
 * function's static variable and each thread's `current`. With -DOWN_THREAD the heap is thread-local, and is not the
 * main thread's.
 *
 * Each argument, and then each line of input, is a command, and a line is answered with one line:
 *   orders N    make a vector of N closures, with garbage and slop between them
 *   lists N     make N pairs, in lists of a thousand
 *   addresses   of the closures, with 0 for one that was dropped
 *   drop        every third of them
 *   gc          collect
 *   slow        collect, and wait for a line half-way
 *   count       collect, and print TYPE:COUNT:BYTES of what survives
 *   garbage     make a pair that nothing holds, and print its address
 *   remember    keep a new string in the static variable, and print its address
 *   table       keep a new string in a table alone, and print its address
 *   thread      keep a new string in a new thread's `current`, and print the thread's id and the address
 *   work        make garbage, until a line comes
 *   forget      from now on, leave the static variable out of collections
 *   peek        print the first closure's id, through a pointer from before a collection
 *   retag       have the second closure point to the first as if that were a pair
 */
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef OWN_THREAD
#define PER_HEAP _Thread_local
#else
#define PER_HEAP
#endif

typedef uintptr_t value;

/* An integer has 0 in its two low bits. */
enum tag { FLONUM = 1, CLOSURE = 2, VECTOR = 3, STRING = 5, TABLE = 6, PAIR = 7 };
enum { FORWARDED = 1, ALIGNMENT = 16, MOST_THREADS = 8 };

struct pair { value car, cdr; };
struct flonum { value unused; double number; };
struct closure { value id, name, environment; };
struct vector { value length, items[]; };
struct string { value length; char bytes[]; };
struct table { value length, *entries; };
struct symbol { struct symbol *left, *right; value binding; const char *name; };

#define INTEGER(n) ((value)(n) << 2)
#define AS(type, v) ((struct type *)((v) & ~(value)7))
#define LENGTH(v) (AS(vector, v)->length >> 2)

PER_HEAP struct heap { char *from, *to, *top; size_t half; value stack[8]; size_t depth; } heap;
_Thread_local value current;
struct symbol *symbols;

static value *currents[MOST_THREADS];
static size_t threads, counts[8], sizes[8];
static bool forgets, is_slow;

static value *remembered(void) {
    static value cache;
    return &cache;
}

/* What a debugger can reach from a slot is whole by the time that it is stored there. */
static void store(value *slot, value v) {
    atomic_signal_fence(memory_order_seq_cst);
    *slot = v;
    atomic_signal_fence(memory_order_seq_cst);
}

static void push(value v) {
    store(&heap.stack[heap.depth], v);
    store(&heap.depth, heap.depth + 1);
}

static value pop(void) {
    store(&heap.depth, heap.depth - 1);
    return heap.stack[heap.depth];
}

static value *binding(const char *name) {
    struct symbol **place = &symbols;
    for (int order; *place && (order = strcmp(name, (*place)->name));) {
        place = order < 0 ? &(*place)->left : &(*place)->right;
    }
    if (!*place) {
        *place = calloc(1, sizeof **place);
        (*place)->name = name;
    }
    return &(*place)->binding;
}

static size_t cell_size(enum tag tag, size_t length) {
    size_t bytes = tag == VECTOR ? 8 + 8 * length : tag == STRING ? 8 + length : tag == CLOSURE ? 24 : 16;
    return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static void relocate(value *slot) {
    for (; *slot & 3; slot = &AS(pair, *slot)->cdr) {
        struct pair *old = AS(pair, *slot);
        enum tag tag = *slot & 7;
        if (old->car == FORWARDED) {
            *slot = old->cdr;
            return;
        }
        size_t size = cell_size(tag, LENGTH(*slot));
        value copy = *slot = (value)memcpy(heap.top, old, size) | tag;
        heap.top += size;
        *old = (struct pair){FORWARDED, copy};
        counts[tag]++;
        sizes[tag] += size;
        value *slots = tag == TABLE ? AS(table, copy)->entries : AS(vector, copy)->items;
        size_t length = tag == VECTOR || tag == TABLE ? LENGTH(copy) : tag == CLOSURE ? 2 : 0;
        for (size_t i = 0; i < length; i++) relocate(&slots[i]);
        if (tag != PAIR) return;
        relocate(&AS(pair, copy)->car);
    }
}

static void relocate_symbols(struct symbol *symbol) {
    for (; symbol; symbol = symbol->right) {
        relocate(&symbol->binding);
        relocate_symbols(symbol->left);
    }
}

static inline __attribute__((always_inline)) void flip(void) {
    char *vacated = heap.from;
    madvise(vacated, heap.half, MADV_DONTNEED);
    heap.from = heap.to;
    heap.to = vacated;
}

__attribute__((noipa)) static void collect(void) {
    memset(counts, 0, sizeof counts);
    memset(sizes, 0, sizeof sizes);
    heap.top = heap.to;
    for (size_t i = 0; i < heap.depth; i++) relocate(&heap.stack[i]);
    for (size_t i = 0; i < threads; i++) relocate(currents[i]);
    if (!forgets) relocate(remembered());
    if (is_slow) {
        puts("half-way");
        getchar();
    }
    relocate_symbols(symbols);
    flip();
}

static value allocate(enum tag tag, size_t length) {
    size_t size = cell_size(tag, length);
    if (heap.top + size > heap.from + heap.half) collect();
    if (heap.top + size > heap.from + heap.half) abort();
    value made = (value)memset(heap.top, 0, size) | tag;
    heap.top += size;
    AS(vector, made)->length = INTEGER(length);
    return made;
}

static value cons(value car, value cdr) {
    push(car);
    push(cdr);
    value made = allocate(PAIR, 0);
    AS(pair, made)->cdr = pop();
    AS(pair, made)->car = pop();
    return made;
}

static value string(const char *text) {
    value made = allocate(STRING, strlen(text));
    memcpy(AS(string, made)->bytes, text, strlen(text));
    return made;
}

static value *order(size_t index) { return &AS(vector, *binding("orders"))->items[index]; }

static void make_orders(size_t count) {
    store(binding("orders"), allocate(VECTOR, count));
    for (size_t i = 0; i < count; i++) {
        char name[32];
        snprintf(name, sizeof name, "order %zu", i);
        push(string(name));
        value slop = allocate(STRING, 8 + i % 3 * ALIGNMENT);
        memset(AS(string, slop), 0xe7, 16 + i % 3 * ALIGNMENT);
        value price = allocate(FLONUM, 0);
        AS(flonum, price)->number = i + 0.5;
        push(cons(price, 0));
        value made = allocate(CLOSURE, 0);
        AS(closure, made)->id = INTEGER(i);
        AS(closure, made)->environment = pop();
        AS(closure, made)->name = pop();
        store(order(i), made);
    }
}

static void make_lists(size_t pairs) {
    value *lists = binding("lists");
    store(lists, allocate(VECTOR, pairs / 1000));
    for (size_t i = 0; i < pairs / 1000; i++) {
        value list = 0;
        for (size_t n = 0; n < 1000; n++) list = cons(INTEGER(n), list);
        store(&AS(vector, *lists)->items[i], list);
    }
}

struct started { value held; pid_t id; sem_t ready; };

static void *hold(void *argument) {
    struct started *started = argument;
    current = started->held;
    currents[threads++] = &current;
    started->id = gettid();
    sem_post(&started->ready);
    for (;;) pause();
    return NULL;
}

static void answer(value v) { printf("%p\n", (void *)AS(pair, v)); }

__attribute__((noipa)) static void peek(void) {
    struct closure *first = AS(closure, *order(0));
    for (const char *from = heap.from; heap.from == from;) cons(0, 0);
    printf("%lu\n", first->id >> 2);
}

static bool is(const char *command, const char *name) { return !strncmp(command, name, strlen(name)); }

/* False if it has printed nothing. */
static bool obey(const char *command) {
    size_t number = strtoul(command + strcspn(command, " "), NULL, 10);
    if (is(command, "orders")) {
        make_orders(number);
    } else if (is(command, "lists")) {
        make_lists(number);
    } else if (is(command, "drop")) {
        for (size_t i = 0; i < LENGTH(*binding("orders")); i += 3) *order(i) = 0;
    } else if (is(command, "gc") || is(command, "slow")) {
        is_slow = is(command, "slow");
        collect();
        is_slow = false;
    } else if (is(command, "work")) {
        while (!poll(&(struct pollfd){.events = POLLIN}, 1, 0)) make_lists(3000);
    } else if (is(command, "forget")) {
        forgets = true;
    } else if (is(command, "peek")) {
        return peek(), true;
    } else if (is(command, "retag")) {
        AS(closure, *order(1))->environment = *order(0) | PAIR;
    } else if (is(command, "addresses")) {
        for (size_t i = 0; i < LENGTH(*binding("orders")); i++) printf("%s0x%lx", i ? " " : "", *order(i) & ~7ul);
        return puts("");
    } else if (is(command, "count")) {
        static const char *const names[] = {0, "flonum", "closure", "vector", 0, "string", "table", "pair"};
        collect();
        for (int tag = 0, rows = 0; tag < 8; tag++) {
            if (counts[tag]) printf("%s%s:%zu:%zu", rows++ ? " " : "", names[tag], counts[tag], sizes[tag]);
        }
        return puts("");
    } else if (is(command, "garbage")) {
        return answer(cons(0, 0)), true;
    } else if (is(command, "remember")) {
        store(remembered(), string("remembered"));
        return answer(*remembered()), true;
    } else if (is(command, "table")) {
        value *entries = calloc(4, sizeof *entries), table = allocate(TABLE, 4);
        AS(table, table)->entries = entries;
        store(binding("table"), table);
        value entry = string("entry");
        store(&entries[2], entry);
        return answer(entry), true;
    } else if (is(command, "thread") && threads < MOST_THREADS) {
        struct started started = {.held = string("current")};
        sem_init(&started.ready, 0, 0);
        pthread_create(&(pthread_t){0}, NULL, hold, &started);
        while (sem_wait(&started.ready)) {}
        printf("%d ", started.id);
        return answer(started.held), true;
    } else {
        abort();
    }
    return false;
}

static void *serve(void *arguments) {
    const char *megabytes = getenv("HEAP_MB");
    heap.half = (megabytes ? strtoul(megabytes, NULL, 10) : 1) << 20;
    heap.top = heap.from = mmap(NULL, 2 * heap.half, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    heap.to = heap.from + heap.half;
    /* So that `orders` is no first node of the tree, and lies to the right of a left branch. */
    for (const char *const *name = (const char *const[]){"print", "car", "quote", NULL}; *name; name++) binding(*name);
    for (char **argument = arguments; *argument; argument++) obey(*argument);
    puts("ready");
    for (char line[80]; fgets(line, sizeof line, stdin);) {
        if (!obey(line)) puts("ok");
    }
    exit(0);
}

int main(int count, char **arguments) {
    (void)count;
    setvbuf(stdin, NULL, _IONBF, 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
#ifdef OWN_THREAD
    pthread_create(&(pthread_t){0}, NULL, serve, arguments + 1);
    for (;;) pause();
#else
    serve(arguments + 1);
#endif
}
