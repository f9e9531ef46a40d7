#include "base/fork.h"

#include <utlist.h>

typedef struct Lock {
    pthread_mutex_t mutex;
    struct Lock *prev, *next;
} Lock;

static bool was_forked;
static Lock *locks;
static pthread_mutex_t list_mutex = PTHREAD_MUTEX_INITIALIZER;

static void hold_list(void) { pthread_mutex_lock(&list_mutex); }
static void release_list(void) { pthread_mutex_unlock(&list_mutex); }

static void start_child(void) {
    was_forked = true;
    for (Lock *lock = locks; lock; lock = lock->next) pthread_mutex_init(&lock->mutex, NULL);
    release_list();
}

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(hold_list, release_list, start_child); }

bool may_use_threads(void) { return !was_forked; }

static void forget_lock(void *object) {
    Lock *lock = object;
    hold_list();
    DL_DELETE(locks, lock);
    release_list();
    pthread_mutex_destroy(&lock->mutex);
}

pthread_mutex_t *new_lock(Pool *pool) {
    Lock *lock = NEW(pool, Lock, 1);
    pthread_mutex_init(&lock->mutex, NULL);
    hold_list();
    DL_APPEND(locks, lock);
    release_list();
    pool_defer(pool, forget_lock, lock);
    return &lock->mutex;
}
