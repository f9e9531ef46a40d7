/* Gives buffers their offsets in an arena. */
#pragma once

#include "graph/plan.h"

/* Sets each offset to a multiple of SNUG_ALIGNMENT, so that buffers that are live together share no byte, and returns
 * the arena's size, which is such a multiple too. The result depends on nothing but the order, sizes and lifetimes. */
int64_t place_buffers(Pool *pool, Buffer **buffers, int count, snug_planner planner);
