/* Dynamic storage allocation: rectangles that are fixed in time, and free to move in address. */
#pragma once

#include "base/shape.h"

typedef struct {
    Span life;
    int64_t size, alignment;
    int64_t offset;
    bool pinned; /* the offset is given */
} Item;

typedef struct {
    int64_t height; /* of the placement that was found */
    int64_t least;  /* no placement is lower */
} Packed;

/* Work counts steps, so that results do not depend on the machine. A core does roughly this many a second. */
#define WORK_PER_SECOND INT64_C(500000000)
#define LEAST_CAPACITY (-1)

/* Sets the offsets: greedily and then, while the result exceeds `capacity` and there is work left, by searching. */
Packed pack_items(Pool *pool, Item *items, int count, int64_t capacity, int64_t work);

/* The indices of `keys` by falling key, and rising index among equals. */
int *falling_order(Pool *pool, const int64_t *keys, int count);

/* ---- Its parts ---- */

/* The items that take room, in order of birth. Their lives count sections: the fewest moments that show which items are
 * live together. */
typedef struct {
    Pool *pool;
    Item *items;
    int *source; /* each item's index in the caller's list */
    int n_items, n_sections;
    int64_t bound; /* the most bytes that are live at once */
} Packing;

Packing make_packing(Pool *pool, const Item *items, int count);

/* Puts each item in turn as low as it fits, pinned ones first. */
void first_fit(const Packing *packing, const int *order, int64_t *offsets);

typedef enum { FITS, IMPOSSIBLE, UNKNOWN } Verdict;

/* What a search needs to place every item once, and whether it can with so much. */
int64_t dive_work(const Packing *packing);
bool can_search(const Packing *packing, int64_t work);

/* Takes its steps off *work. `capacity` is at least the bound. Sets the offsets only if the items fit. */
Verdict search_packing(const Packing *packing, int64_t capacity, int64_t *work, int64_t *offsets);

/* The same, but it starts from the offsets, and searches only near the items that are too high. It proves nothing. */
bool repair_packing(const Packing *packing, int64_t capacity, int64_t *work, int64_t *offsets);
