/* Tags for tospace's native-memory tracking. Copy this file into your project; there is nothing to link.
 *
 * Each function is one call of posix_madvise with advice that glibc and musl ignore, so it does nothing and makes no
 * system call while tospace is absent. The recorder recognises the call by its length.
 *
 * A category is any name of up to 32 bytes. Tags given before tracking began are not known to it.
 * Under a strict -std=c99 or the like, define _POSIX_C_SOURCE as 200112L or later.
 */
#ifndef TOSPACE_H
#define TOSPACE_H

#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

struct tospace_note {
    uint64_t kind;
    uint64_t address;
    uint64_t size;
    const char *category;
};

static inline void tospace_send(uint64_t kind, const void *address, size_t size, const char *category) {
    struct tospace_note note = {kind, (uintptr_t)address, size, category};
    (void)posix_madvise(&note, 0x746f73706163u, POSIX_MADV_DONTNEED);
}

/* Gives a category to a block that malloc has just returned. After a realloc, tag it again. */
static inline void tospace_tag_block(const void *block, const char *category) {
    tospace_send(1, block, 0, category);
}

/* Gives a category to mapped pages, at any time after they were reserved. */
static inline void tospace_tag_region(const void *start, size_t size, const char *category) {
    tospace_send(2, start, size, category);
}

/* Marks a malloc block as a chunk for arenas. Chunk bytes that no arena reports are pooled free chunks. */
static inline void tospace_tag_chunk(const void *block) {
    tospace_send(3, block, 0, NULL);
}

/* Begins an arena, which any address of its own identifies. */
static inline void tospace_arena_begin(const void *arena, const char *category) {
    tospace_send(4, arena, 0, category);
}

/* Reports the bytes in all the chunks that an arena now holds. */
static inline void tospace_arena_size(const void *arena, size_t size) {
    tospace_send(5, arena, size, NULL);
}

static inline void tospace_arena_end(const void *arena) {
    tospace_send(6, arena, 0, NULL);
}

#endif
