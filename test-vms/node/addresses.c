// A Node-API addon that tells where V8 has an object: a napi_value points to the object's tagged address.

#include <stddef.h>
#include <stdint.h>

typedef void *napi_env, *napi_info;
typedef uintptr_t *napi_value;

int napi_get_cb_info(napi_env, napi_info, size_t *, napi_value *, napi_value *, void **);
int napi_create_double(napi_env, double, napi_value *);
int napi_create_function(napi_env, const char *, size_t, napi_value (*)(napi_env, napi_info), void *, napi_value *);

// The address of the argument, or with a second argument that of its backing store. It allocates only after it has looked.
static napi_value address(napi_env env, napi_info info) {
    size_t count = 2;
    napi_value arguments[2], result;
    napi_get_cb_info(env, info, &count, arguments, NULL, NULL);
    uintptr_t object = *arguments[0] - 1;
    if (count == 2) object = ((uintptr_t *)object)[2] - 1;
    napi_create_double(env, (double)object, &result);
    return result;
}

napi_value napi_register_module_v1(napi_env env, napi_value exports) {
    napi_create_function(env, "address", 7, address, NULL, &exports);
    return exports;
}
