/* Each stub breaks one rule. A comment marks the line that is to be named, with the kind of finding. */

#include <stdio.h>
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
    value pair = caml_alloc_small(2, 0); /* pair: unregistered-value */
    Field(pair, 0) = text;
    Field(pair, 1) = text;
    return pair;
}

value stub_names(value unit) {
    CAMLparam1(unit);
    CAMLlocal2(second, pair);
    value first = caml_copy_string("first");
    second = caml_copy_string("second"); /* names: unregistered-value */
    pair = caml_alloc_tuple(2);
    Store_field(pair, 0, first);
    Store_field(pair, 1, second);
    CAMLreturn(pair);
}

value stub_returned(value text) {
    caml_copy_double(1.0); /* returned: unregistered-value */
    return text;
}

value stub_checksum(value text) {
    CAMLparam1(text);
    CAMLlocal2(sum, pair);
    const char *bytes = String_val(text);
    sum = caml_copy_int64(caml_string_length(text));
    long first = bytes[0]; /* checksum: stale-pointer */
    pair = caml_alloc_tuple(2);
    Store_field(pair, 0, sum);
    Store_field(pair, 1, Val_long(first));
    CAMLreturn(pair);
}

value stub_copy(value text) {
    CAMLparam1(text);
    CAMLreturn(caml_copy_string(String_val(text))); /* copy: stale-pointer */
}

value stub_boxed(value number) {
    double unboxed = Double_val(number);
    value some = caml_alloc(1, 0);
    value boxed = caml_copy_double(unboxed);
    Field(some, 0) = boxed; /* boxed: unregistered-value */
    return some;
}

static value cons(long head, value tail) {
    value cell = caml_alloc_small(2, 0); /* range: unregistered-value */
    Field(cell, 0) = Val_long(head);
    Field(cell, 1) = tail;
    return cell;
}

value stub_range(value count) {
    value list = Val_emptylist;
    for (long n = Long_val(count) - 1; n >= 0; n--) list = cons(n, list);
    return list;
}

value stub_twice(value action, value numbers) {
    caml_callback(action, Val_unit);
    return Val_long(Long_val(Field(numbers, 0)) + Long_val(Field(numbers, 1))); /* twice: unregistered-value */
}

static value remembered;

value stub_remember(value text) {
    remembered = text;
    return Val_unit;
}

value stub_recall(value unit) { (void)unit; return remembered; } /* recall: unregistered-value */

value stub_put(value file, value text) {
    CAMLparam2(file, text);
    const char *bytes = String_val(text);
    size_t length = caml_string_length(text);
    caml_enter_blocking_section();
    ssize_t written = write(Int_val(file), bytes, length); /* put: stale-pointer */
    caml_leave_blocking_section();
    CAMLreturn(Val_long(written));
}

value stub_fail(value text) {
    CAMLparam1(text);
    caml_failwith(String_val(text)); /* fail: stale-pointer */
    CAMLreturn(Val_unit);
}

value stub_seventh(value a, value b, value c, value d, value e, value f, value text) {
    CAMLparam5(a, b, c, d, e);
    CAMLxparam1(f);
    value some = caml_alloc_small(1, 0); /* seventh: unregistered-value */
    Field(some, 0) = text;
    CAMLreturn(some);
}

value stub_rare(value number, value text) {
    if (Long_val(number) % 47 != 0) return Val_none;
    value some = caml_alloc_small(1, 0); /* rare: unregistered-value */
    Field(some, 0) = text;
    return some;
}

value stub_set(value holder, value text) { Field(holder, 0) = text; return Val_unit; } /* set: missing-barrier */

value stub_set_quickly(value array, value index, value text) { Field(array, Long_val(index)) = text; return Val_unit; } /* set_quickly: missing-barrier */

value stub_label(value unit) { /* label: missing-barrier */
    CAMLparam1(unit);
    CAMLlocal2(pair, text);
    pair = caml_alloc_tuple(2);
    text = caml_copy_string("first");
    Field(pair, 0) = text;
    text = caml_copy_string("second");
    Field(pair, 1) = text;
    CAMLreturn(pair);
}

value stub_table(value text) { /* table: missing-barrier */
    value table = caml_alloc_shr(300, 0);
    for (int n = 0; n < 300; n++) Field(table, n) = text;
    return table;
}

static value published;

value stub_publish(value text) { /* publish: missing-barrier */
    value was = published;
    published = text;
    if (was == 0) caml_register_generational_global_root(&published);
    return Val_unit;
}

value stub_unfilled(value number) {
    CAMLparam1(number);
    CAMLlocal2(pair, text);
    pair = caml_alloc_small(2, 0); /* unfilled: uninitialized-block */
    text = caml_copy_string("first");
    Store_field(pair, 0, text);
    Store_field(pair, 1, number);
    CAMLreturn(pair);
}

value stub_half(value number) {
    value pair = caml_alloc_small(2, 0); /* half: uninitialized-block */
    Field(pair, 0) = number;
    return pair;
}

value stub_big(value count) {
    CAMLparam1(count);
    CAMLlocal2(array, text);
    array = caml_alloc_shr(Long_val(count), 0); /* big: uninitialized-block */
    for (long n = 0; n < Long_val(count); n++) {
        text = caml_copy_string("element");
        caml_initialize(&Field(array, n), text);
    }
    CAMLreturn(array);
}

#if __GNUC__ >= 12
#pragma GCC diagnostic ignored "-Wdangling-pointer"
#endif
value stub_early(value text) { /* early: bad-root */
    CAMLparam1(text);
    if (Byte(text, 0) == 't') return Val_long(0);
    CAMLreturn(Val_long(1));
}

value stub_quick(value number) {
    value boxed = caml_copy_int64(Long_val(number)); /* quick: unregistered-value */
    fflush(stdout);
    return boxed;
}

value stub_finished(value text) {
    value pair = caml_alloc_small(2, 0);
    Field(pair, 0) = Val_long(Byte(text, 0) ? 6 : 0); /* finished: unregistered-value */
    Field(pair, 1) = Val_long('t');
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
    return caml_copy_string(Label_val(owner)); /* owned: use-after-finalize */
}

value stub_put_owned(value file, value owner) {
    const char *label = Label_val(owner);
    size_t length = strlen(label);
    caml_enter_blocking_section();
    ssize_t written = write(Int_val(file), label, length); /* put_owned: use-after-finalize */
    caml_leave_blocking_section();
    return Val_long(written);
}
