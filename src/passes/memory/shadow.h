/* Shadow memory for the verifier: says what every address holds, exactly, at a cost that does not grow with the size of
 * tensors. Strided regions are kept as repeating patterns. */
#pragma once

#include "base/shape.h"

/* Level 0 is a run of `span` addresses. Each further level repeats the one below, with rising strides. */
typedef struct {
    int64_t start;
    int depth;
    struct {
        int64_t count, stride;
        int64_t span; /* from the first address to the end of the last repeat */
    } level[MAX_RANK + 1];
} Region;

static inline int64_t region_end(const Region *region) { return region->start + region->level[region->depth].span; }

void contiguous_region(Region *region, int64_t start, int64_t size);

/* A box, not empty, of a tensor whose element [0][0]... is at `origin` and takes `unit` addresses. */
void box_region(Region *region, int64_t origin, int unit, const Shape *strides, const Box *box);

/* Part of a value that starts at `origin`; so a mark also tells which element is at its address. */
typedef struct {
    int value; /* 0 for nothing */
    int64_t origin;
} Mark;

typedef struct {
    struct Segment *segments;
    int count, capacity;
    int gap; /* the spare room lies before this segment, where the last change was */
} Shadow;

/* Makes every address hold nothing. A new shadow starts as zeros, and needs this first. */
void shadow_clear(Pool *pool, Shadow *shadow);

void shadow_write(Pool *pool, Shadow *shadow, const Region *region, Mark mark);

/* As memmove. Values take their origins with them. */
void shadow_move(Pool *pool, Shadow *shadow, int64_t to, int64_t from, int64_t size);

/* The values of marks that may stand in a region. */
typedef struct {
    Mark mark;
    bool or_nothing;
} Expected;

/* Whether all of the region is as expected. If not, *found is a value that is there instead. */
bool shadow_holds(const Shadow *shadow, const Region *region, Expected expected, int *found);
