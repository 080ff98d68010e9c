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

void heap_create(size_t nursery_bytes, bool cards) {
    heap.cage = mmap(NULL, 4 * QUARTER, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (heap.cage == MAP_FAILED) die("out of memory");
    if (cards && !(heap.cards = calloc(4 * QUARTER / CARD, 1))) die("out of memory");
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
    case TEXT:
    case FILLER: bytes = header->length; break;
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

static uint8_t *card_of(void *at) { return &heap.cards[((char *)at - heap.cage) / CARD]; }

WHOLE void store(value *slot, value to) {
    *slot = to;
    if (heap.bugs & MISSING_BARRIER || !holds(heap.old, slot) || !holds(&heap.nursery, object_of(to))) return;
    if (heap.cards) {
        *card_of(slot) = 1;
        return;
    }
    if (heap.remembered_count == heap.remembered_room) {
        heap.remembered_room = 2 * heap.remembered_room + 64;
        heap.remembered = realloc(heap.remembered, heap.remembered_room * sizeof(value *));
        if (!heap.remembered) die("out of memory");
        tag_block(heap.remembered, "remembered set");
    }
    heap.remembered[heap.remembered_count++] = slot;
}

/* In a collection in place: how many more objects may be promoted, and those that stay and are yet to be scanned. */
static size_t copies_left;
static struct header **kept;
static size_t kept_count;

static void forward(volatile value *slot) {
    value *object = object_of(*slot);
    if (heap.in_place && holds(heap.old, object) && !header_of(object)->marked) {
        header_of(object)->marked = 1;
        kept[kept_count++] = header_of(object);
    }
    if (!holds(&heap.nursery, object) && !(heap.old->next && holds(heap.old->next, object))) return;
    struct header *header = header_of(object);
    if (!header->forwarded) {
        size_t size = cell_size(header);
        if (heap.in_place && (!copies_left || room_in(heap.old) < size)) {
            header->to_itself = 1;
            kept[kept_count++] = header;
        } else {
            copies_left--;
            struct header *copy = memcpy(heap.old->top, header, size);
            copy->marked = heap.in_place;
            atomic_signal_fence(memory_order_seq_cst);
            heap.old->top += size;
            atomic_signal_fence(memory_order_seq_cst);
            *object = value_of(copy + 1);
        }
        atomic_signal_fence(memory_order_seq_cst);
        header->forwarded = 1;
        atomic_signal_fence(memory_order_seq_cst);
    }
    if (!header->to_itself) *slot = *object;
}

static void scan(struct header *header) {
    size_t count;
    value *slots = slots_of(header + 1, &count);
    if (heap.bugs & FIELD_NOT_SCANNED && header->type == PAIR) count--;
    for (size_t index = 0; index < count; index++) {
        forward(&slots[index]);
        if (heap.in_place) store(&slots[index], slots[index]);
    }
}

/* Forwards the old slots that are on record, if `minor`, and clears the record. */
static void drain_record(volatile struct space *old, bool minor) {
    for (size_t index = 0; minor && index < heap.remembered_count; index++) forward(heap.remembered[index]);
    heap.remembered_count = 0;
    if (!heap.cards) return;
    for (char *cell = old->start; minor && cell < old->mark; cell += cell_size((struct header *)cell)) {
        size_t count;
        for (value *slot = slots_of((struct header *)cell + 1, &count); count--; slot++)
            if (*card_of(slot)) forward(slot);
    }
    memset(card_of(old->start), 0, (size_t)(old->end - old->start) / CARD);
}

/* Makes filler of all that does not stay. */
static void sweep(volatile struct space *space) {
    for (char *cell = space->start; cell < space->top; cell += cell_size((struct header *)cell)) {
        struct header *header = (struct header *)cell;
        struct header filler = {.type = FILLER, .length = (uint32_t)(cell_size(header) - sizeof filler)};
        *header = header->marked || header->to_itself ? (struct header){.type = header->type, .length = header->length} : filler;
    }
}

WHOLE static void release_spaces(void) {
    heap.state = RELEASING;
    if (heap.in_place) {
        sweep(&heap.nursery);
        sweep(heap.old);
        return;
    }
    heap.nursery.top = heap.nursery.start;
    volatile struct space *left = heap.old->next;
    if (!left) return;
    heap.old->next = NULL;
    protect(left->start, (size_t)(left->end - left->start), PROT_NONE);
    free((void *)left);
}

WHOLE static void collect(bool major, size_t room) {
    volatile struct space *old = heap.old;
    if (major) add_old_space(2 * (used(old) + used(&heap.nursery)) + 2 * nursery_size() + room);
    old->condemned = major || heap.in_place;
    heap.old->mark = heap.old->top;
    heap.state = COPYING;
    heap.collections++;

    for (int index = 0; index < heap.global_count; index++) forward(&heap.globals[index].held);
    for (int index = 0; index < heap.depth; index++) forward(&heap.stack[index]);
    if (!(heap.bugs & FORGOTTEN_ROOT)) forward(&heap.cache);
    drain_record(old, !old->condemned);
    for (char *cell = heap.old->mark; cell < heap.old->top || kept_count;) {
        struct header *header = kept_count ? kept[--kept_count] : (struct header *)cell;
        if (header == (struct header *)cell) cell += cell_size(header);
        scan(header);
    }

    release_spaces();
    heap.state = IDLE;
}

void minor_collection(void) { collect(room_in(heap.old) < used(&heap.nursery), 0); }

void major_collection(size_t room) { collect(true, room); }

void in_place_collection(size_t copies) {
    if (!(kept = malloc(used(heap.old) + used(&heap.nursery) + sizeof *kept))) die("out of memory");
    copies_left = copies;
    heap.in_place = true;
    collect(false, 0);
    heap.in_place = false;
    free(kept);
}
