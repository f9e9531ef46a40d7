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

static inline json_t *new_list(Pool *pool) { return own_json(pool, json_array()); }

/* Jansson passes a NULL up through json_pack, but not through a list. */
static inline void append_json(Pool *pool, json_t *list, json_t *item) {
    if (json_array_append_new(list, item)) fail(pool, SNUG_NO_MEMORY, "out of memory");
}

static inline json_t *json_integers(Pool *pool, const int64_t *numbers, int64_t count) {
    json_t *list = new_list(pool);
    for (int64_t i = 0; i < count; i++) append_json(pool, list, json_integer(numbers[i]));
    return list;
}
