/* The native methods of Elements: they keep a pointer into an array past the end of its critical section. */
#include <jni.h>

static jbyte *volatile kept_elements;

JNIEXPORT void JNICALL Java_Elements_keep(JNIEnv *env, jclass owner, jbyteArray array) {
    (void)owner;
    kept_elements = (*env)->GetPrimitiveArrayCritical(env, array, NULL);
    (*env)->ReleasePrimitiveArrayCritical(env, array, kept_elements, 0);
}

JNIEXPORT jlong JNICALL Java_Elements_pointer(JNIEnv *env, jclass owner) {
    (void)env, (void)owner;
    return (jlong)kept_elements;
}

JNIEXPORT jlong JNICALL Java_Elements_variable(JNIEnv *env, jclass owner) {
    (void)env, (void)owner;
    return (jlong)&kept_elements;
}
