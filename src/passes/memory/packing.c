#include "passes/memory/packing.h"

#include <stdlib.h>

typedef struct {
    int64_t key, tie_break;
    int index;
} Rank;

static int by_rank(const void *left, const void *right) {
    const Rank *a = left, *b = right;
    if (a->key != b->key) return a->key < b->key ? 1 : -1;
    if (a->tie_break != b->tie_break) return a->tie_break < b->tie_break ? 1 : -1;
    return a->index - b->index;
}

static int *sort_ranks(Pool *pool, Rank *ranks, int count) {
    for (int i = 0; i < count; i++) ranks[i].index = i;
    qsort(ranks, count, sizeof *ranks, by_rank);
    int *order = NEW(pool, int, count);
    for (int i = 0; i < count; i++) order[i] = ranks[i].index;
    return order;
}

int *falling_order(Pool *pool, const int64_t *keys, int count) {
    Rank *ranks = NEW(pool, Rank, count);
    for (int i = 0; i < count; i++) ranks[i].key = keys[i];
    return sort_ranks(pool, ranks, count);
}

/* A section closes at the first death after a birth. */
static void find_sections(Packing *p, const Item *items, const int *kept, int n) {
    int64_t *times = NEW(p->pool, int64_t, 2 * (int64_t)n);
    for (int i = 0; i < n; i++) {
        times[i] = ~items[kept[i]].life.hi; /* the lower indices, since a death precedes a birth at the same time */
        times[n + i] = ~items[kept[i]].life.lo;
    }
    const int *events = falling_order(p->pool, times, 2 * n);
    int *index = NEW(p->pool, int, n);
    for (int64_t e = 0, live = 0; e < 2 * n; e++) {
        int i = events[e] % n;
        if (events[e] >= n) {
            index[i] = p->n_items++;
            p->source[index[i]] = kept[i];
            p->items[index[i]] = items[kept[i]];
            p->items[index[i]].life.lo = p->n_sections;
            live += items[kept[i]].size;
            p->bound = max64(p->bound, live);
        } else {
            p->n_sections += events[e - 1] >= n;
            p->items[index[i]].life.hi = p->n_sections;
            live -= items[kept[i]].size;
        }
    }
}

Packing make_packing(Pool *pool, const Item *items, int count) {
    Packing p = {pool, NEW(pool, Item, count), NEW(pool, int, count)};
    int *kept = NEW(pool, int, count), n_kept = 0;
    int64_t stacked = 0;
    for (int i = 0; i < count; i++) {
        int64_t top = checked_add(pool, items[i].pinned ? items[i].offset : 0, items[i].size);
        p.bound = max64(p.bound, top);
        stacked = checked_add(pool, checked_add(pool, stacked, top), items[i].alignment);
        if (items[i].size && items[i].life.lo < items[i].life.hi) kept[n_kept++] = i;
    }
    checked_mul(pool, stacked, 4); /* so no later sum overflows */
    find_sections(&p, items, kept, n_kept);
    return p;
}

enum { FIRST_FIT_WORK = 500 /* per item */, GREEDY_ORDERS = 5, LONG = 600 /* sections */ };

typedef struct {
    Packing packing;
    Packed result;
    int64_t goal, work;
    int64_t *best, *trial; /* offsets */
} Packer;

static bool is_settled(const Packer *p) {
    return p->result.height <= max64(p->goal, p->result.least) ||
           (p->goal != LEAST_CAPACITY && p->result.least > p->goal);
}

static void consider_trial(Packer *p) {
    int64_t height = p->packing.bound;
    for (int i = 0; i < p->packing.n_items; i++) height = max64(height, p->trial[i] + p->packing.items[i].size);
    if (height >= p->result.height) return;
    p->result.height = height;
    memcpy(p->best, p->trial, p->packing.n_items * sizeof *p->best);
}

/* The greedy orders, by two falling keys and then by birth. The first reaches the bound on most networks. */
static Rank greedy_rank(int order, const Item *item) {
    switch (order) {
    case 0: return (Rank){item->size, 0};
    case 1: return (Rank){item->size, item->life.hi};
    case 2: return (Rank){item->size, length(item->life)};
    case 3: return (Rank){min64(item->size, INT32_MAX) * length(item->life), item->size};
    default: return (Rank){length(item->life), item->size};
    }
}

static void try_greedy(Packer *p, int order) {
    Pool *pool = pool_child(p->packing.pool);
    int count = p->packing.n_items;
    Rank *ranks = NEW(pool, Rank, count);
    for (int i = 0; i < count; i++) ranks[i] = greedy_rank(order, &p->packing.items[i]);
    first_fit(&p->packing, sort_ranks(pool, ranks, count), p->trial);
    pool_free(pool);
    consider_trial(p);
}

/* Every height that matters is a multiple of this. */
static int64_t common_unit(const Packing *packing) {
    int64_t unit = 0;
    for (const Item *item = packing->items; item < packing->items + packing->n_items; item++) {
        int64_t numbers[] = {item->size, item->pinned ? item->offset : item->alignment > 1 ? item->alignment : 0};
        for (int i = 0; i < COUNT(numbers); i++)
            for (int64_t other = numbers[i], remainder; other; unit = other, other = remainder)
                remainder = unit % other;
    }
    return unit;
}

static bool is_long(const Packing *packing) { return packing->n_sections > LONG; }

static Verdict fit_within(Packer *p, int64_t target, int64_t *work) {
    if (is_long(&p->packing)) {
        memcpy(p->trial, p->best, p->packing.n_items * sizeof *p->trial);
        if (repair_packing(&p->packing, target, work, p->trial)) return FITS;
    }
    return can_search(&p->packing, *work) ? search_packing(&p->packing, target, work, p->trial) : UNKNOWN;
}

/* Tries the goal or the bound first, and then bisects with a share of the work that is left. */
static void search_heights(Packer *p) {
    int64_t unit = common_unit(&p->packing), lowest = max64(p->goal, p->result.least);
    for (int64_t target = lowest; !is_settled(p) && lowest < p->result.height;) {
        int64_t share = p->goal == LEAST_CAPACITY ? p->work / 3 : p->work;
        if (is_long(&p->packing) ? share < p->packing.n_items : !can_search(&p->packing, share)) return;
        p->work -= share;
        Verdict verdict = fit_within(p, target, &share);
        p->work += share;
        if (verdict == FITS)
            consider_trial(p);
        else
            lowest = round_up(target + 1, unit);
        if (verdict == IMPOSSIBLE) p->result.least = lowest;
        target = lowest + round_down((p->result.height - lowest) / 2, unit);
    }
}

Packed pack_items(Pool *pool, Item *items, int count, int64_t capacity, int64_t work) {
    Pool *own = pool_child(pool);
    Packer p = {make_packing(own, items, count), {INT64_MAX}, capacity, work, NEW(own, int64_t, count),
                NEW(own, int64_t, count)};
    p.result.least = p.packing.bound;
    try_greedy(&p, 0);
    int64_t cost = (int64_t)count * FIRST_FIT_WORK;
    for (int order = 1; order < GREEDY_ORDERS && !is_settled(&p) && p.work >= cost; order++, p.work -= cost)
        try_greedy(&p, order);
    if (!is_settled(&p)) search_heights(&p);
    for (int i = 0; i < count; i++)
        if (!items[i].pinned) items[i].offset = 0;
    for (int i = 0; i < p.packing.n_items; i++) items[p.packing.source[i]].offset = p.best[i];
    pool_free(own);
    return p.result;
}
