/* The `--tags` mode: the VM tells tospace what its native memory is for, and has two arenas to report. */
#include <stdlib.h>

#include "../../crates/native/include/tospace.h"
#include "vm.h"

enum { CHUNK_BYTES = 32 << 10 };

struct chunk {
    struct chunk *next;
};

struct arena {
    const char *category;
    struct chunk *chunks;
    size_t size;
};

bool tagging;
static struct arena arenas[] = {{.category = "compiler"}, {.category = "symbols"}};
/* Chunks that no arena uses. */
static struct chunk *pool;

void tag_block(const volatile void *block, const char *category) {
    if (tagging) tospace_tag_block((const void *)block, category);
}

void tag_region(const void *start, size_t bytes, const char *category) {
    if (tagging) tospace_tag_region(start, bytes, category);
}

static void move_chunk(struct chunk **from, struct chunk **to) {
    struct chunk *chunk = *from;
    *from = chunk->next;
    chunk->next = *to;
    *to = chunk;
}

void resize_arena(size_t index, size_t chunks) {
    struct arena *arena = &arenas[index % (sizeof arenas / sizeof *arenas)];
    if (tagging && !arena->size) tospace_arena_begin(arena, arena->category);
    for (; arena->size > chunks * CHUNK_BYTES; arena->size -= CHUNK_BYTES) move_chunk(&arena->chunks, &pool);
    for (; arena->size < chunks * CHUNK_BYTES; arena->size += CHUNK_BYTES) {
        if (!pool) {
            if (!(pool = calloc(1, CHUNK_BYTES))) abort();
            if (tagging) tospace_tag_chunk(pool);
        }
        move_chunk(&pool, &arena->chunks);
    }
    if (tagging && arena->size) tospace_arena_size(arena, arena->size);
    if (tagging && !arena->size) tospace_arena_end(arena);
}
