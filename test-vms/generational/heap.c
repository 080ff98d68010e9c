/* A nursery whose survivors are promoted at once, and an old space that each major collection maps anew. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "vm.h"

#define PAGE ((size_t)4096)
#define QUARTER ((size_t)256 << 20)
/* Each of these is one function in the executable, with its own name. */
#define WHOLE __attribute__((noipa))

volatile struct heap heap;

static _Noreturn void die(const char *why) {
    fprintf(stderr, "%s\n", why);
    abort();
}

static void protect(char *start, size_t bytes, int protection) {
    if (mmap(start, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) == MAP_FAILED)
        die("out of memory");
}

static void map_space(volatile struct space *space, size_t offset, size_t bytes) {
    bytes = (bytes + PAGE - 1) / PAGE * PAGE;
    if (bytes > QUARTER - PAGE) die("out of memory");
    protect(heap.cage + offset, bytes, PROT_READ | PROT_WRITE);
    tag_region(heap.cage + offset, bytes, space == &heap.nursery ? "nursery" : "old space");
    space->top = space->mark = space->start = heap.cage + offset;
    space->end = space->start + bytes;
}

/* Old spaces take the cage's last three quarters in turn. */
static void add_old_space(size_t bytes) {
    static size_t turn;
    volatile struct space *space = calloc(1, sizeof *space);
    if (!space) die("out of memory");
    map_space(space, QUARTER * (1 + turn++ % 3), bytes);
    space->next = heap.old;
    heap.old = space;
}

static size_t used(volatile struct space *space) { return (size_t)(space->top - space->start); }
static size_t room_in(volatile struct space *space) { return (size_t)(space->end - space->top); }
static size_t nursery_size(void) { return (size_t)(heap.nursery.end - heap.nursery.start); }
static bool holds(volatile struct space *space, void *at) { return (char *)at >= space->start && (char *)at < space->top; }

void heap_create(size_t nursery_bytes) {
    heap.cage = mmap(NULL, 4 * QUARTER, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (heap.cage == MAP_FAILED) die("out of memory");
    heap.cache = NIL;
    map_space(&heap.nursery, PAGE, nursery_bytes);
    add_old_space(4 * nursery_bytes);
}

size_t cell_size(const struct header *header) {
    size_t bytes;
    switch (header->type) {
    case PAIR: bytes = sizeof(struct pair); break;
    case NODE: bytes = sizeof(struct node); break;
    case VECTOR: bytes = header->length * sizeof(value); break;
    case TEXT: bytes = header->length; break;
    case FLOAT: bytes = sizeof(double); break;
    default: die("the heap is corrupt: a header has no type");
    }
    /* Even an empty object has room for its forwarding word. */
    return sizeof *header + (bytes ? (bytes + 7) / 8 * 8 : 8);
}

value *slots_of(void *object, size_t *count) {
    enum type type = header_of(object)->type;
    *count = type == VECTOR ? header_of(object)->length : type == PAIR || type == NODE ? 2 : 0;
    return object;
}

WHOLE static void *allocate(volatile struct space *space, struct header header) {
    struct header *cell = (struct header *)space->top;
    space->top += cell_size(&header);
    memset(cell, 0, cell_size(&header));
    *cell = header;
    size_t count;
    value *slots = slots_of(cell + 1, &count);
    while (count) slots[--count] = NIL;
    return cell + 1;
}

void *make(enum type type, uint32_t length) {
    struct header header = {.type = type, .length = length};
    size_t size = cell_size(&header);
    if (size > nursery_size() / 4) {
        if (room_in(heap.old) < size) major_collection(size);
        return allocate(heap.old, header);
    }
    if (room_in(&heap.nursery) < size) minor_collection();
    return allocate(&heap.nursery, header);
}

WHOLE void store(value *slot, value to) {
    *slot = to;
    if (heap.bugs & MISSING_BARRIER || !holds(heap.old, slot) || !holds(&heap.nursery, object_of(to))) return;
    if (heap.remembered_count == heap.remembered_room) {
        heap.remembered_room = 2 * heap.remembered_room + 64;
        heap.remembered = realloc(heap.remembered, heap.remembered_room * sizeof(value *));
        if (!heap.remembered) die("out of memory");
        tag_block(heap.remembered, "remembered set");
    }
    heap.remembered[heap.remembered_count++] = slot;
}

static void forward(volatile value *slot) {
    value *object = object_of(*slot);
    if (!holds(&heap.nursery, object) && !(heap.old->next && holds(heap.old->next, object))) return;
    struct header *header = header_of(object);
    if (!header->forwarded) {
        size_t size = cell_size(header);
        struct header *copy = memcpy(heap.old->top, header, size);
        atomic_signal_fence(memory_order_seq_cst);
        heap.old->top += size;
        atomic_signal_fence(memory_order_seq_cst);
        *object = value_of(copy + 1);
        atomic_signal_fence(memory_order_seq_cst);
        header->forwarded = 1;
        atomic_signal_fence(memory_order_seq_cst);
    }
    *slot = *object;
}

WHOLE static void release_spaces(void) {
    heap.state = RELEASING;
    heap.nursery.top = heap.nursery.start;
    heap.remembered_count = 0;
    volatile struct space *left = heap.old->next;
    if (!left) return;
    heap.old->next = NULL;
    protect(left->start, (size_t)(left->end - left->start), PROT_NONE);
    free((void *)left);
}

WHOLE static void collect(bool major, size_t room) {
    if (major) {
        add_old_space(2 * (used(heap.old) + used(&heap.nursery)) + 2 * nursery_size() + room);
        heap.old->next->condemned = true;
    }
    heap.old->mark = heap.old->top;
    heap.state = COPYING;
    heap.collections++;

    for (int index = 0; index < heap.global_count; index++) forward(&heap.globals[index].held);
    for (int index = 0; index < heap.depth; index++) forward(&heap.stack[index]);
    if (!(heap.bugs & FORGOTTEN_ROOT)) forward(&heap.cache);
    for (size_t index = 0; !major && index < heap.remembered_count; index++) forward(heap.remembered[index]);
    for (char *cell = heap.old->mark; cell < heap.old->top; cell += cell_size((struct header *)cell)) {
        struct header *header = (struct header *)cell;
        size_t count;
        value *slots = slots_of(header + 1, &count);
        if (heap.bugs & FIELD_NOT_SCANNED && header->type == PAIR) count--;
        for (size_t index = 0; index < count; index++) forward(&slots[index]);
    }

    release_spaces();
    heap.state = IDLE;
}

void minor_collection(void) { collect(room_in(heap.old) < used(&heap.nursery), 0); }

void major_collection(size_t room) { collect(true, room); }
