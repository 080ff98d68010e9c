/* Preloaded: a thread that, a little after each time the file $STUCK appears, removes it and spends 1.5 s in vfork,
   where it cannot be stopped. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static void *stick(void *path) {
    for (;;) {
        usleep(20000);
        if (unlink(path) == 0 && vfork() == 0) {
            usleep(1500000);
            _exit(0);
        }
    }
    return NULL;
}

__attribute__((constructor)) static void start(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, stick, getenv("STUCK"));
}
