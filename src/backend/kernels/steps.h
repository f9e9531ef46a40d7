/* Between the elementwise interpreter's walk, in map.c, and its steps. */
#pragma once

#include "backend/kernels/map.h"
#include "backend/kernels/simd.h"

/* Vector i of bundle n is at first + n * bundle_bytes + i * vector_bytes. The two share a word, since a scalar's load
 * takes the turn of a vector's. */
typedef struct {
    char *first;
    int64_t strides;
} Slot;

enum { BUNDLE_BYTES_BITS = 16 };

INLINE int64_t slot_strides(int64_t bundle_bytes, int64_t vector_bytes) {
    return vector_bytes * (1 << BUNDLE_BYTES_BITS) + bundle_bytes;
}

/* A run of bundles, each of which has `vectors` of `count` lanes. */
typedef struct {
    int vectors, count;
    const Slot *prefetched; /* or NULL: what lies so many bytes after each of its vectors is fetched meanwhile */
    int64_t ahead;
    Slot slots[MAX_MAP_SLOTS];
} Frame;

void KERNEL(run_steps)(const MapStep *steps, const Frame *frame, int64_t bundles);

/* Does the elements that fill whole vectors, and returns how many. `b` is NULL for the map's number. */
int64_t KERNEL(map_bytes)(const ByteMap *map, char *out, const char *a, const char *b, int64_t count);
