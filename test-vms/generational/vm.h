/* Values, objects and the heap of a small generational VM. */
#ifndef VM_H
#define VM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* An integer times two, or an object's offset in the cage over four, plus one. Offset 0 is nil. */
typedef uint32_t value;
#define NIL ((value)1)

#define CARD 128

enum type { PAIR = 1, NODE, VECTOR, TEXT, FLOAT, FILLER, TYPE_LIMIT };

/* It lies before an object's address. Once `forwarded` is set, the object's first word is the value of its copy, unless it
 * forwards `to_itself`. */
struct header {
    uint32_t forwarded : 1;
    uint32_t type : 7;
    uint32_t to_itself : 1;
    uint32_t marked : 1;
    /* Of a vector, a text or a filler. */
    uint32_t length;
};

struct pair {
    value head, tail;
};

struct node {
    value next, data;
    int32_t id;
};

struct space {
    char *start, *top, *end;
    /* Where the top was when the collection began. */
    char *mark;
    bool condemned;
    volatile struct space *next;
};

struct global {
    char name[24];
    value held;
};

enum state { IDLE, COPYING, RELEASING };

enum bug { FORGOTTEN_ROOT = 1, MISSING_BARRIER = 2, FIELD_NOT_SCANNED = 4, WRONG_SIZE = 8, OVERRUN = 16 };

struct heap {
    char *cage;
    struct space nursery;
    /* The old space. During a major collection, the one that it replaces follows it. */
    volatile struct space *old;
    enum state state;
    /* Collections begun. */
    uint64_t collections;
    /* The slots of old objects that the barrier has seen take a young value. */
    value **remembered;
    size_t remembered_count, remembered_room;
    /* With `--cards`, in their place: a byte for each CARD bytes of the cage, which the barrier sets. */
    uint8_t *cards;
    /* Whether the collection under way leaves objects where they are. */
    bool in_place;
    struct global globals[256];
    int global_count;
    value stack[64];
    int depth;
    value cache;
    unsigned bugs;
};

extern volatile struct heap heap;

static inline void *object_of(value of) { return of & 1 && of != NIL ? heap.cage + (size_t)(of - 1) * 4 : NULL; }
static inline value value_of(void *object) { return (value)(((char *)object - heap.cage) / 4 + 1); }
static inline struct header *header_of(void *object) { return (struct header *)object - 1; }

void heap_create(size_t nursery_bytes, bool cards);
size_t cell_size(const struct header *header);
/* An object's slots, and their number. */
value *slots_of(void *object, size_t *count);
/* A new object whose slots are nil. It may collect, so values must wait on the stack. */
void *make(enum type type, uint32_t length);
/* Sets a slot of an object, with the write barrier. */
void store(value *slot, value to);
void minor_collection(void);
/* Leaves at least `room` bytes free in the old space. */
void major_collection(size_t room);
/* Marks and sweeps the old space. It can promote only `copies` objects, and the others forward to themselves. */
void in_place_collection(size_t copies);

/* Whether the tags below are sent. */
extern bool tagging;
void tag_block(const volatile void *block, const char *category);
void tag_region(const void *start, size_t bytes, const char *category);
void resize_arena(size_t index, size_t chunks);

#endif
