/* A forked child has only the thread that forked, so it must not wait for any other. */
#pragma once

#include <pthread.h>

#include "base/pool.h"

/* False in a child, where GNU OpenMP would wait for the parent's team. */
bool may_use_threads(void);

/* A mutex that is free in a child, whichever thread held it. So it must guard nothing that outlasts one holder. */
pthread_mutex_t *new_lock(Pool *pool);
