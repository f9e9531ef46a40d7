/* A stream that writes to memory, which goes with the pool unless it is finished. */
#pragma once

#include <stdio.h>

#include "base/pool.h"

typedef struct {
    FILE *stream;
    char *text;
    size_t size, capacity;
} Text;

Text *begin_text(Pool *pool);
char *finish_text(Pool *pool, Text *text); /* for the caller to free() */
