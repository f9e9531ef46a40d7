/* uthash, taking its memory from the variable `pool` of the calling function, so tables need no clean-up. */
#pragma once

#include "base/pool.h"

#define uthash_malloc(size) pool_alloc(pool, 1, size)
#define uthash_free(memory, size) ((void)0)

#include <uthash.h>
