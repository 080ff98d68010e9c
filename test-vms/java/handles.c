/* The native method of Natives: it makes JNI handles of each kind, valid and not. */
#include <jni.h>
#include <stdio.h>
#include <unistd.h>

JNIEXPORT void JNICALL Java_Natives_handles(JNIEnv *env, jclass owner, jobject kept, jclass type) {
    JNIEnv jni = *env;
    jobject doomed = jni->AllocObject(env, type);
    jweak cleared = jni->NewWeakGlobalRef(env, doomed);
    jni->DeleteLocalRef(env, doomed);
    jclass system = jni->FindClass(env, "java/lang/System");
    jni->CallStaticVoidMethod(env, system, jni->GetStaticMethodID(env, system, "gc", "()V"));
    (void)owner;

    jobject global = jni->NewGlobalRef(env, kept), deleted_global = jni->NewGlobalRef(env, kept);
    jweak weak = jni->NewWeakGlobalRef(env, kept), deleted_weak = jni->NewWeakGlobalRef(env, kept);
    jobject local = jni->NewLocalRef(env, kept), deleted_local = jni->NewLocalRef(env, kept);
    /* From here on `local` is in an outer frame. */
    jni->PushLocalFrame(env, 4);
    jobject inner = jni->NewLocalRef(env, kept);
    jni->PushLocalFrame(env, 4);
    jobject popped = jni->NewLocalRef(env, kept);
    jni->PopLocalFrame(env, NULL);
    jni->DeleteGlobalRef(env, deleted_global);
    jni->DeleteWeakGlobalRef(env, deleted_weak);
    jni->DeleteLocalRef(env, deleted_local);
    jobject all[] = {global, weak, local, inner, cleared, deleted_global, deleted_weak, deleted_local, popped};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) printf(i ? " %p" : "%p", (void *)all[i]);
    puts("");
    fflush(stdout);
    char byte;
    if (read(0, &byte, 1) < 0) perror("read");
    jni->PopLocalFrame(env, NULL);
}
