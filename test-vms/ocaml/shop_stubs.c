#include <stdio.h>

#define CAML_NAME_SPACE
#include <caml/alloc.h>
#include <caml/callback.h>
#include <caml/memory.h>

value shop_print_addresses(value array) {
    for (mlsize_t i = 0; i < Wosize_val(array); i++) {
        value item = Field(array, i);
        printf("0x%lx ", Is_block(item) ? (unsigned long)item : 0);
    }
    printf("\n");
    fflush(stdout);
    return Val_unit;
}

static value shop_kept;

value shop_keep(value kept) {
    shop_kept = kept;
    caml_register_generational_global_root(&shop_kept);
    return Val_unit;
}

value shop_with_local(value callback) {
    CAMLparam1(callback);
    CAMLlocal1(local);
    local = caml_copy_string("local to C");
    CAMLreturn(caml_callback(callback, Val_unit));
}

/* These two damage the heap on purpose. */

value shop_poke(value block, value index, value stored) {
    Field(block, Long_val(index)) = stored;
    return Val_unit;
}

value shop_poke_address(value block, value index, value address) {
    return shop_poke(block, index, Long_val(address));
}
