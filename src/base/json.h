/* jansson's values, owned by a pool. */
#pragma once

#include <jansson.h>

#include "base/pool.h"

static inline void release_json(void *json) { json_decref(json); }

/* Takes what a constructor returned, so NULL means that memory is short. */
static inline json_t *own_json(Pool *pool, json_t *json) {
    if (!json) fail(pool, SNUG_NO_MEMORY, "out of memory");
    pool_defer(pool, release_json, json);
    return json;
}
