#define CAML_NAME_SPACE
#include <caml/alloc.h>
#include <caml/memory.h>

value pairs_tagged(value text) {
    value pair = caml_alloc_tuple(2);
    Store_field(pair, 0, text);
    Store_field(pair, 1, Val_int(0));
    return pair;
}
