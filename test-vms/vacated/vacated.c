/* A VM of strings, with a nursery and an old space of two halves: vacated STEP...
 *
 * Two of its steps keep a pointer across a collection, and then only read through it, which leaves the heap sound. A
 * comment marks each line that is to be named. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define SPACE ((size_t)1 << 20)
#define WHOLE __attribute__((noipa))

struct string {
    /* The bytes in the cell, or the address of its copy plus one. */
    uintptr_t header;
    char text[];
};

struct space {
    char *start, *top, *end;
};

struct space nursery, old[2];
struct string *root;
volatile int active, from, is_major, is_copying, collections;

static struct string *place(struct space *space, size_t bytes) {
    struct string *string = (struct string *)space->top;
    string->header = bytes;
    space->top += bytes;
    return string;
}

WHOLE static void release(void) {
    nursery.top = nursery.start;
    if (is_major) old[from].top = old[from].start;
    is_copying = 0;
}

WHOLE static void collect(int major) {
    is_major = major;
    from = active;
    is_copying = 1;
    active ^= major;
    if (root && (major || ((char *)root >= nursery.start && (char *)root < nursery.end))) {
        struct string *copy = memcpy(place(&old[active], root->header), root, root->header);
        root->header = (uintptr_t)copy + 1;
        root = copy;
    }
    release();
    collections++;
}

/* It touches only the header. */
WHOLE static struct string *allocate(size_t length) {
    size_t bytes = (sizeof(struct string) + length + 8) / 8 * 8;
    if ((size_t)(nursery.end - nursery.top) < bytes) collect(0);
    return place(&nursery, bytes);
}

static struct string *make(const char *text) {
    struct string *string = allocate(strlen(text));
    strcpy(string->text, text);
    return string;
}

WHOLE static void after_minor(void) {
    allocate(1000);
    struct string *string = root = make("young");
    collect(0);
    printf("%c\n", string->text[0]); /* after_minor */
}

WHOLE static void after_major(void) {
    root = make("old");
    collect(0);
    struct string *string = root;
    collect(1);
    printf("%zu\n", strlen(string->text)); /* after_major */
}

/* Fills the nursery several times over, and has the kernel write to strings that the VM has not touched. */
static void sound(void) {
    int zeros = open("/dev/zero", O_RDONLY);
    for (int round = 0; round < 3; round++) {
        for (int before = collections; collections == before;) root = make("some text");
        if (round == 1) collect(1);
        if (read(zeros, allocate(100000)->text, 100000) != 100000) exit(3);
    }
    puts(root->text);
}

WHOLE static void run(char **steps) {
    for (; *steps; steps++) {
        if (!strcmp(*steps, "after_minor")) after_minor();
        if (!strcmp(*steps, "after_major")) after_major();
        if (!strcmp(*steps, "sound")) sound();
        int status;
        fflush(stdout);
        if (!strcmp(*steps, "fork") && fork()) exit(wait(&status) < 0 || status);
    }
}

int main(int count, char **arguments) {
    struct space *spaces[] = {&nursery, &old[0], &old[1]};
    for (int index = 0; index < 3; index++) {
        char *start = mmap(NULL, SPACE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (start == MAP_FAILED) return 2;
        *spaces[index] = (struct space){start, start, start + SPACE};
    }
    run(arguments + (count > 0));
}
