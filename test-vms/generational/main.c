/* The interpreter, which runs a line as it parses it. README.md lists its statements. */
#include <ctype.h>
#include <inttypes.h>
#include <poll.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vm.h"

static const char *const TYPE_NAMES[TYPE_LIMIT] = {NULL, "Pair", "Node", "Vector", "Text", "Float", NULL};
static const char *const BUG_NAMES[] = {"forgotten-root", "missing-barrier", "field-not-scanned", "wrong-size", "overrun"};

static const char *rest;
static jmp_buf on_error;
/* Whether to make garbage while no line is waiting, and how long to rest after each round. */
static bool churning;
static int churn_rest_ms;

static _Noreturn void fail(const char *why) {
    printf("error: %s", why);
    longjmp(on_error, 1);
}

static void push(value pushed) {
    if (heap.depth == sizeof heap.stack / sizeof *heap.stack) fail("the value stack overflowed");
    heap.stack[heap.depth] = pushed;
    heap.depth++;
}

static value pop(void) { return heap.stack[--heap.depth]; }
static value top(void) { return heap.stack[heap.depth - 1]; }

static bool eat(const char *mark) {
    while (isspace((unsigned char)*rest)) rest++;
    if (strncmp(rest, mark, strlen(mark))) return false;
    rest += strlen(mark);
    return true;
}

static void expect(const char *mark) {
    if (!eat(mark)) fail("a mark is missing");
}

static void *object_in(value held, enum type type) {
    void *object = object_of(held);
    if (!object || (type && header_of(object)->type != type)) fail("expected another kind of value");
    return object;
}

/* Makes a pair or a node of the two values on top of the stack. */
static void link_two(enum type type, int32_t id) {
    void *object = make(type, 0);
    size_t count;
    value *slots = slots_of(object, &count);
    if (type == NODE) ((struct node *)object)->id = id;
    while (count) store(&slots[--count], pop());
    push(value_of(object));
}

static void push_float(double number) { push(value_of(memcpy(make(FLOAT, 0), &number, sizeof number))); }

static void expression(void);

/* Reads an integer and the mark after it. */
static int32_t integer(const char *then) {
    expression();
    expect(then);
    if (top() & 1) fail("expected an integer");
    return (int32_t)pop() >> 1;
}

static uint32_t count(const char *then) {
    int32_t number = integer(then);
    if (number < 0) fail("expected a count");
    return (uint32_t)number;
}

static void two_values(void) {
    expression();
    expect(",");
    expression();
    expect(")");
}

static bool constructor(void) {
    if (eat("pair(")) {
        two_values();
        link_two(PAIR, 0);
    } else if (eat("node(")) {
        int32_t id = integer(",");
        two_values();
        link_two(NODE, id);
    } else if (eat("vector(")) {
        push(value_of(make(VECTOR, count(")"))));
    } else if (eat("list(")) {
        uint32_t id = count(")");
        for (push(NIL); id--; link_two(NODE, (int32_t)id)) push(NIL);
    } else if (eat("nodes(")) {
        uint32_t length = count(")");
        push(value_of(make(VECTOR, length)));
        for (uint32_t id = 0; id < length; id++) {
            push(NIL);
            push(NIL);
            link_two(NODE, (int32_t)id);
            value node = pop();
            store((value *)object_of(top()) + id, node);
        }
    } else {
        return false;
    }
    return true;
}

static bool literal(void) {
    if (eat("\"")) {
        size_t length = strcspn(rest, "\"");
        void *text = memcpy(make(TEXT, (uint32_t)length), rest, length);
        if (heap.bugs & WRONG_SIZE && length > 8) header_of(text)->length -= 8;
        push(value_of(text));
        rest += length;
        expect("\"");
    } else if (isdigit((unsigned char)*rest) || *rest == '-') {
        char *end;
        double number = strtod(rest, &end);
        memchr(rest, '.', (size_t)(end - rest)) ? push_float(number) : push((value)(int32_t)number << 1);
        rest = end;
    } else if (eat("nil")) {
        push(NIL);
    } else if (eat("cached()")) {
        push(heap.cache);
    } else if (eat("collections()")) {
        push((value)heap.collections << 1);
    } else {
        return false;
    }
    return true;
}

/* A global, which is made if an assignment to it follows. */
static volatile value *global(void) {
    char name[sizeof heap.globals->name] = {0};
    for (size_t length = 0; length < sizeof name - 1 && (isalnum((unsigned char)*rest) || *rest == '_');)
        name[length++] = *rest++;
    for (int index = 0; index < heap.global_count; index++)
        if (!strcmp((char *)heap.globals[index].name, name)) return &heap.globals[index].held;
    if (!*name || rest[strspn(rest, " ")] != '=') fail("expected a name that is defined");
    if (heap.global_count == sizeof heap.globals / sizeof *heap.globals) fail("there is no room for that name");
    volatile struct global *made = &heap.globals[heap.global_count];
    memcpy((char *)made->name, name, sizeof name);
    made->held = NIL;
    heap.global_count++;
    return &made->held;
}

/* Reads a field or an element of the object on top of the stack, and gives its index among that object's words. */
static bool selector(size_t *index) {
    static const struct {
        const char *mark;
        enum type type;
        size_t index;
    } FIELDS[] = {{".head", PAIR, 0}, {".tail", PAIR, 1}, {".next", NODE, 0}, {".data", NODE, 1}};
    for (size_t field = 0; field < sizeof FIELDS / sizeof *FIELDS; field++) {
        if (!eat(FIELDS[field].mark)) continue;
        object_in(top(), FIELDS[field].type);
        *index = FIELDS[field].index;
        return true;
    }
    if (!eat("[")) return false;
    *index = count("]");
    if (*index >= header_of(object_in(top(), VECTOR))->length + !!(heap.bugs & OVERRUN)) fail("out of bounds");
    return true;
}

static bool assigned;

/* Leaves its value on the stack. An assignment is an expression too. */
static void expression(void) {
    if (!constructor() && !literal()) {
        volatile value *slot = global();
        if (eat("=")) {
            expression();
            *slot = top();
            assigned = true;
            return;
        }
        push(*slot);
    }
    for (size_t index; selector(&index);) {
        if (eat("=")) {
            expression();
            value to = pop();
            store((value *)object_of(top()) + index, to);
            assigned = true;
            return;
        }
        push(((value *)object_of(pop()))[index]);
    }
}

static void show(FILE *out, value shown) {
    void *object = object_of(shown);
    if (!object) shown == NIL ? fprintf(out, "nil") : fprintf(out, "%d", (int32_t)shown >> 1);
    else if (header_of(object)->type == TEXT) fprintf(out, "%.*s", (int)header_of(object)->length, (char *)object);
    else if (header_of(object)->type == FLOAT) fprintf(out, "%g", *(double *)object);
    else fprintf(out, "%s@%p", TYPE_NAMES[header_of(object)->type], object);
}

static void census(FILE *out) {
    size_t objects[TYPE_LIMIT] = {0}, bytes[TYPE_LIMIT] = {0};
    volatile struct space *spaces[] = {&heap.nursery, heap.old};
    for (int index = 0; index < 2; index++) {
        for (char *cell = spaces[index]->start; cell < spaces[index]->top;) {
            struct header *header = (struct header *)cell;
            cell += cell_size(header);
            objects[header->type]++;
            bytes[header->type] += cell_size(header);
        }
    }
    const char *gap = "";
    for (int type = PAIR; type < FILLER; type++) {
        if (!objects[type]) continue;
        fprintf(out, "%s%s:%zu:%zu", gap, TYPE_NAMES[type], objects[type], bytes[type]);
        gap = " ";
    }
}

static void *argument(void) {
    expression();
    expect(")");
    return object_in(pop(), 0);
}

static void switch_bug_on(void) {
    for (unsigned bug = 0; bug < sizeof BUG_NAMES / sizeof *BUG_NAMES; bug++) {
        if (!eat(BUG_NAMES[bug])) continue;
        heap.bugs |= 1u << bug;
        expect("\")");
        return;
    }
    fail("there is no such bug");
}

static void statement(FILE *out) {
    if (eat("address(")) {
        fprintf(out, "%p", argument());
    } else if (eat("addresses(")) {
        size_t length;
        value *slots = slots_of(argument(), &length);
        for (size_t index = 0; index < length; index++)
            fprintf(out, "%s0x%" PRIxPTR, index ? " " : "", (uintptr_t)object_of(slots[index]));
    } else if (eat("count()")) {
        census(out);
    } else if (eat("minor(")) {
        for (uint32_t times = eat(")") ? 1 : count(")"); times--;) minor_collection();
    } else if (eat("gc(")) {
        for (uint32_t times = eat(")") ? 1 : count(")"); times--;) major_collection(0);
    } else if (eat("sweep(")) {
        in_place_collection(count(")"));
    } else if (eat("arena(")) {
        uint32_t index = count(",");
        resize_arena(index, count(")"));
    } else if (eat("garbage(")) {
        for (uint32_t objects = count(")"); objects--;) make(FLOAT, 0);
    } else if (eat("churn(")) {
        churn_rest_ms = eat(")") ? 0 : (int)count(")");
        churning = true;
    } else if (eat("stop()")) {
        churning = false;
    } else if (eat("cache(")) {
        heap.cache = value_of(argument());
    } else if (eat("bug(\"")) {
        switch_bug_on();
    } else {
        assigned = false;
        expression();
        if (!assigned) show(out, top());
        pop();
    }
}

/* Prints the answer of the line's last statement. */
static void run(const char *line) {
    static char *answer;
    static size_t length;
    FILE *out = open_memstream(&answer, &length);
    int depth = heap.depth;
    rest = line;
    if (!setjmp(on_error)) {
        do {
            rewind(out);
            statement(out);
        } while (eat(";"));
        if (*rest) fail("expected ;");
        fflush(out);
        length ? (void)fwrite(answer, 1, length, stdout) : (void)printf("ok");
    }
    heap.depth = depth;
    putchar('\n');
    fclose(out);
    free(answer);
}

/* Replaces the pairs of a ring, which lies at the bottom of the stack, and checks those that it takes out. */
static void churn_once(void) {
    static uint32_t round;
    if (heap.stack[0] == NIL) heap.stack[0] = value_of(make(VECTOR, 64));
    for (uint32_t turn = 0; turn < 64; turn++) {
        struct pair *kept = object_of(((value *)object_of(heap.stack[0]))[turn]);
        if (kept && (kept->head != (round - 1) << 1 || *(double *)object_of(kept->tail) != turn)) abort();
        make(TEXT, 20);
        push(round << 1);
        push_float(turn);
        link_two(PAIR, 0);
        value pair = pop();
        store((value *)object_of(heap.stack[0]) + turn, pair);
    }
    round++;
}

__attribute__((noipa)) static void serve(char **programs) {
    push(NIL);
    while (*programs) run(*programs++);
    puts("ready");
    char *line = NULL;
    for (size_t room = 0;; run(line)) {
        while (churning && !poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, churn_rest_ms)) churn_once();
        if (getline(&line, &room, stdin) < 0) break;
    }
    free(line);
}

int main(int argc, char **argv) {
    /* A line in stdio's buffer would be one that `poll` does not see. */
    setvbuf(stdin, NULL, _IONBF, 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
    if ((tagging = argc > 1 && !strcmp(argv[1], "--tags"))) argc--, argv++;
    bool cards = argc > 1 && !strcmp(argv[1], "--cards");
    if (cards) argc--, argv++;
    bool sized = argc > 2 && !strcmp(argv[1], "--nursery");
    heap_create(sized ? strtoul(argv[2], NULL, 10) : 256 << 10, cards);
    serve(argv + (sized ? 3 : 1));
}
