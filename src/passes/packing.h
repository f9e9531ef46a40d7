/* Dynamic storage allocation: rectangles that are fixed in time, and free to move in address. */
#pragma once

#include "base/shape.h"

typedef struct {
    Span life;
    int64_t size, alignment;
    int64_t offset;
    bool pinned; /* the offset is given */
} Item;

/* Items with bytes, whose lives count sections: the fewest moments that show which items are live together. */
typedef struct {
    Pool *pool;
    Item *items;
    int *source; /* each item's index in the caller's list */
    int n_items, n_sections;
    int64_t *load; /* live bytes, by section */
    int64_t bound; /* the highest load */
} Packing;

Packing make_packing(Pool *pool, const Item *items, int count);

/* The indices of `keys` by falling key, and rising index among equals. */
int *falling_order(Pool *pool, const int64_t *keys, int count);

/* Puts each item in turn as low as it fits, pinned ones first, and returns the height. */
int64_t first_fit(const Packing *packing, const int *order, int64_t *offsets);
