/* The native methods of Extras: they keep an array in a JNI critical section, and lock an object. */
#include <jni.h>
#include <stdatomic.h>
#include <unistd.h>

static atomic_bool held;

JNIEXPORT void JNICALL Java_Extras_hold(JNIEnv *env, jclass owner, jbyteArray array) {
    (void)owner;
    void *bytes = (*env)->GetPrimitiveArrayCritical(env, array, NULL);
    for (held = 1; held;) usleep(1000);
    (*env)->ReleasePrimitiveArrayCritical(env, array, bytes, 0);
}

JNIEXPORT jboolean JNICALL Java_Extras_isHeld(JNIEnv *env, jclass owner) {
    (void)env, (void)owner;
    return held;
}

JNIEXPORT void JNICALL Java_Extras_letGo(JNIEnv *env, jclass owner) {
    (void)env, (void)owner;
    held = 0;
}

JNIEXPORT void JNICALL Java_Extras_enter(JNIEnv *env, jclass owner, jobject object) {
    (void)owner;
    (*env)->MonitorEnter(env, object);
}
