/* A library that allocates before `main`. */
#include <stdlib.h>

static void *volatile table;

__attribute__((constructor)) static void fill_table(void) {
    for (int i = 0; i < 1000; i++) table = malloc(10000);
}
