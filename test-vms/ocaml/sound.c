/* The twins of the stubs in buggy.c. They register no more than they must. */

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CAML_NAME_SPACE
#include <caml/alloc.h>
#include <caml/callback.h>
#include <caml/custom.h>
#include <caml/fail.h>
#include <caml/memory.h>
#include <caml/signals.h>

value stub_pair(value text) {
    CAMLparam1(text);
    value pair = caml_alloc_small(2, 0);
    Field(pair, 0) = text;
    Field(pair, 1) = text;
    CAMLreturn(pair);
}

value stub_names(value unit) {
    CAMLparam1(unit);
    CAMLlocal2(first, second);
    first = caml_copy_string("first");
    second = caml_copy_string("second");
    value pair = caml_alloc_tuple(2);
    Store_field(pair, 0, first);
    Store_field(pair, 1, second);
    CAMLreturn(pair);
}

value stub_returned(value text) {
    CAMLparam1(text);
    /* Nothing can reach this block, so its fields do not matter. */
    caml_alloc_small(3, 0);
    caml_copy_double(1.0);
    CAMLreturn(text);
}

/* The text is not used after the first allocation. */
value stub_checksum(value text) {
    CAMLparam0();
    CAMLlocal1(sum);
    long first = String_val(text)[0];
    sum = caml_copy_int64(caml_string_length(text));
    value pair = caml_alloc_tuple(2);
    Store_field(pair, 0, sum);
    Store_field(pair, 1, Val_long(first));
    CAMLreturn(pair);
}

value stub_copy(value text) {
    CAMLparam1(text);
    value copy = caml_alloc_string(caml_string_length(text));
    memcpy(Bytes_val(copy), String_val(text), caml_string_length(text));
    CAMLreturn(copy);
}

/* The number is not used after the first allocation. */
value stub_boxed(value number) {
    return caml_alloc_some(caml_copy_double(Double_val(number)));
}

static value cons(long head, value tail) {
    CAMLparam1(tail);
    value cell = caml_alloc_small(2, 0);
    Field(cell, 0) = Val_long(head);
    Field(cell, 1) = tail;
    CAMLreturn(cell);
}

/* The list is overwritten by each call that may move it. */
value stub_range(value count) {
    value list = Val_emptylist;
    for (long n = Long_val(count) - 1; n >= 0; n--) list = cons(n, list);
    return list;
}

value stub_twice(value action, value numbers) {
    CAMLparam1(numbers);
    caml_callback(action, Val_unit);
    CAMLreturn(Val_long(Long_val(Field(numbers, 0)) + Long_val(Field(numbers, 1))));
}

static value remembered;

value stub_remember(value text) {
    value was = remembered;
    remembered = text;
    if (was == 0) caml_register_global_root(&remembered);
    return Val_unit;
}

value stub_recall(value unit) {
    (void)unit;
    return remembered;
}

value stub_put(value file, value text) {
    char bytes[64];
    size_t length = caml_string_length(text) % sizeof bytes;
    memcpy(bytes, String_val(text), length);
    caml_enter_blocking_section();
    ssize_t written = write(Int_val(file), bytes, length);
    caml_leave_blocking_section();
    return Val_long(written);
}

value stub_fail(value text) {
    caml_failwith_value(text);
}

value stub_seventh(value a, value b, value c, value d, value e, value f, value text) {
    return a + b + c + d + e + f == 0 ? Val_none : caml_alloc_some(text);
}

value stub_rare(value number, value text) {
    return Long_val(number) % 47 != 0 ? Val_none : caml_alloc_some(text);
}

value stub_set(value holder, value text) {
    Store_field(holder, 0, text);
    return Val_unit;
}

value stub_set_quickly(value array, value index, value text) {
    Store_field(array, Long_val(index), text);
    return Val_unit;
}

value stub_label(value unit) {
    CAMLparam1(unit);
    CAMLlocal1(pair);
    pair = caml_alloc_tuple(2);
    Store_field(pair, 0, caml_copy_string("first"));
    Store_field(pair, 1, caml_copy_string("second"));
    CAMLreturn(pair);
}

/* caml_alloc_shr does not collect. */
value stub_table(value text) {
    value table = caml_alloc_shr(300, 0);
    for (int n = 0; n < 300; n++) caml_initialize(&Field(table, n), text);
    return table;
}

static value published = Val_unit;

value stub_publish(value text) {
    if (published == Val_unit) caml_register_generational_global_root(&published);
    caml_modify_generational_global_root(&published, text);
    return Val_unit;
}

value stub_unfilled(value number) {
    CAMLparam0();
    CAMLlocal1(text);
    text = caml_copy_string("first");
    value pair = caml_alloc_small(2, 0);
    Field(pair, 0) = text;
    Field(pair, 1) = number;
    CAMLreturn(pair);
}

value stub_half(value number) {
    value pair = caml_alloc_small(2, 0);
    Field(pair, 0) = number;
    Field(pair, 1) = Val_long(0);
    return pair;
}

value stub_big(value count) {
    CAMLparam0();
    CAMLlocal1(array);
    array = caml_alloc(Long_val(count), 0);
    for (long n = 0; n < Long_val(count); n++) Store_field(array, n, caml_copy_string("element"));
    CAMLreturn(array);
}

value stub_early(value text) {
    CAMLparam1(text);
    CAMLreturn(Val_long(Byte(text, 0) != 't'));
}

value stub_quick(value number) {
    return Val_long(Long_val(number));
}

/* The text is not used after the allocation. */
value stub_finished(value text) {
    long length = caml_string_length(text), first = Byte(text, 0);
    value pair = caml_alloc_small(2, 0);
    Field(pair, 0) = Val_long(length);
    Field(pair, 1) = Val_long(first);
    return pair;
}

#define Label_val(v) (*(char **)Data_custom_val(v))

static void finalize_label(value owner) { free(Label_val(owner)); }

static struct custom_operations label_operations = {.identifier = "label", .finalize = finalize_label};

value stub_owner(value text) {
    char *label = strdup(String_val(text));
    value owner = caml_alloc_custom(&label_operations, sizeof label, 0, 1);
    Label_val(owner) = label;
    return owner;
}

value stub_owned(value owner) {
    CAMLparam1(owner);
    CAMLreturn(caml_copy_string(Label_val(owner)));
}

/* The label is freed in the blocking section, and is not used after that. */
value stub_put_owned(value file, value owner) {
    char bytes[64];
    const char *volatile label = Label_val(owner);
    size_t length = strlen(label) % sizeof bytes;
    memcpy(bytes, label, length);
    caml_enter_blocking_section();
    ssize_t written = write(Int_val(file), bytes, length);
    caml_leave_blocking_section();
    return Val_long(written);
}
