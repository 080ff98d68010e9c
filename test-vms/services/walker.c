/* A JVMTI agent that follows every reference in the heap again and again, as memory profilers do. It changes nothing. */
#include <jvmti.h>
#include <unistd.h>

static jint JNICALL visit(jvmtiHeapReferenceKind kind, const jvmtiHeapReferenceInfo *info, jlong class_tag,
                          jlong referrer_class_tag, jlong size, jlong *tag, jlong *referrer_tag, jint length, void *data) {
    (void)kind, (void)info, (void)class_tag, (void)referrer_class_tag, (void)size;
    (void)tag, (void)referrer_tag, (void)length, (void)data;
    return JVMTI_VISIT_OBJECTS;
}

static void JNICALL walk(jvmtiEnv *jvmti, JNIEnv *jni, void *data) {
    (void)jni, (void)data;
    jvmtiHeapCallbacks callbacks = {.heap_reference_callback = visit};
    do usleep(100000);
    while ((*jvmti)->FollowReferences(jvmti, 0, NULL, NULL, &callbacks, NULL) == JVMTI_ERROR_NONE);
}

static void JNICALL started(jvmtiEnv *jvmti, JNIEnv *jni, jthread current) {
    (void)current;
    jclass type = (*jni)->FindClass(jni, "java/lang/Thread");
    jthread thread = (*jni)->NewObject(jni, type, (*jni)->GetMethodID(jni, type, "<init>", "()V"));
    (*jvmti)->RunAgentThread(jvmti, thread, walk, NULL, JVMTI_THREAD_NORM_PRIORITY);
}

JNIEXPORT jint Agent_OnLoad(JavaVM *vm, char *options, void *reserved) {
    (void)options, (void)reserved;
    jvmtiEnv *jvmti;
    jvmtiCapabilities capabilities = {.can_tag_objects = 1};
    jvmtiEventCallbacks callbacks = {.VMInit = started};
    return (*vm)->GetEnv(vm, (void **)&jvmti, JVMTI_VERSION_1_2) || (*jvmti)->AddCapabilities(jvmti, &capabilities) ||
           (*jvmti)->SetEventCallbacks(jvmti, &callbacks, sizeof callbacks) ||
           (*jvmti)->SetEventNotificationMode(jvmti, JVMTI_ENABLE, JVMTI_EVENT_VM_INIT, NULL);
}
