/* Sizes as people write them, and the time. */
#pragma once

#include "base/pool.h"

/* Reads 4096, 512KiB, 1.5M or 2MB. K, M, G and KiB, MiB, GiB are powers of 1024; kB, MB, GB are powers of 1000. */
bool parse_size(const char *text, int64_t *bytes);

const char *size_text(Pool *pool, int64_t bytes); /* "640 B", "1.50 MiB" */

double seconds_now(void); /* on a clock that never steps */

/* For qsort, in rising order. */
static inline int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}
