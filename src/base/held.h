/* Memory from a caller's allocator. */
#pragma once

#include "base/pool.h"

/* Until `pool` is freed. NULL for 0 bytes. */
void *hold_block(Pool *pool, const snug_allocator *allocator, int64_t bytes);
