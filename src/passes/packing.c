#include "passes/packing.h"

#include <stdlib.h>

typedef struct {
    int64_t key;
    int index;
} Keyed;

static int by_falling_key(const void *left, const void *right) {
    const Keyed *a = left, *b = right;
    return a->key != b->key ? (a->key < b->key ? 1 : -1) : a->index - b->index;
}

int *falling_order(Pool *pool, const int64_t *keys, int count) {
    Keyed *keyed = NEW(pool, Keyed, count);
    for (int i = 0; i < count; i++) keyed[i] = (Keyed){keys[i], i};
    qsort(keyed, count, sizeof *keyed, by_falling_key);
    int *order = NEW(pool, int, count);
    for (int i = 0; i < count; i++) order[i] = keyed[i].index;
    return order;
}

/* A section closes at the first death after a birth. */
static void find_sections(Packing *p) {
    int n = p->n_items;
    int64_t *times = NEW(p->pool, int64_t, 2 * (int64_t)n);
    for (int i = 0; i < n; i++) {
        times[i] = ~p->items[i].life.hi; /* the lower indices, since a death precedes a birth at the same time */
        times[n + i] = ~p->items[i].life.lo;
    }
    const int *events = falling_order(p->pool, times, 2 * n);
    p->load = NEW(p->pool, int64_t, n);
    int64_t live = 0;
    for (int e = 0; e < 2 * n; e++) {
        Item *item = &p->items[events[e] % n];
        if (events[e] >= n) {
            item->life.lo = p->n_sections;
            live += item->size;
            continue;
        }
        if (events[e - 1] >= n) p->load[p->n_sections++] = live;
        p->bound = max64(p->bound, live);
        item->life.hi = p->n_sections;
        live -= item->size;
    }
}

Packing make_packing(Pool *pool, const Item *items, int count) {
    Packing p = {pool, NEW(pool, Item, count), NEW(pool, int, count)};
    int64_t highest = 0; /* no sum of offsets and sizes exceeds twice this */
    for (int i = 0; i < count; i++) {
        const Item *item = &items[i];
        if (!item->size || item->life.lo >= item->life.hi) continue;
        highest = checked_add(pool, checked_add(pool, highest, item->size), item->alignment);
        if (item->pinned) highest = checked_add(pool, highest, item->offset);
        p.source[p.n_items] = i;
        p.items[p.n_items++] = *item;
    }
    checked_mul(pool, highest, 2);
    find_sections(&p);
    return p;
}

/* ---- First fit ---- */

/* Addresses in use, as sorted spans that do not touch. */
typedef struct {
    Span *spans;
    int count, capacity;
} Taken;

/* A node of a segment tree over the sections. Its spans merge, so that a query does not visit every live item. */
typedef struct {
    Taken throughout, sometime;
} Era;

enum { MAX_SETS = 4 * 32 }; /* an interval meets at most four nodes on each level of the tree */

typedef struct {
    Taken *sets[MAX_SETS];
    int count;
} Sets;

static int first_reaching(const Taken *taken, int64_t address) {
    int lo = 0;
    for (int hi = taken->count; lo < hi;) {
        int middle = (lo + hi) / 2;
        if (taken->spans[middle].hi < address)
            lo = middle + 1;
        else
            hi = middle;
    }
    return lo;
}

static void take(Pool *pool, Taken *taken, Span span) {
    if (taken->count == taken->capacity) {
        taken->capacity = 2 * taken->count + 2;
        Span *larger = NEW(pool, Span, taken->capacity);
        taken->spans = taken->count ? memcpy(larger, taken->spans, taken->count * sizeof(Span)) : larger;
    }
    int from = first_reaching(taken, span.lo), to = from;
    for (; to < taken->count && taken->spans[to].lo <= span.hi; to++)
        span = (Span){min64(span.lo, taken->spans[to].lo), max64(span.hi, taken->spans[to].hi)};
    if (to != from + 1) memmove(&taken->spans[from + 1], &taken->spans[to], (taken->count - to) * sizeof(Span));
    taken->spans[from] = span;
    taken->count += from + 1 - to;
}

/* Lists the sets that an item with this life must avoid, and those that it joins. */
static void find_sets(Era *eras, int at, Span era, Span life, Sets *avoid, Sets *join) {
    if (life.hi <= era.lo || era.hi <= life.lo) return;
    bool covers = life.lo <= era.lo && era.hi <= life.hi;
    Taken *obstacles = covers ? &eras[at].sometime : &eras[at].throughout;
    if (obstacles->count) avoid->sets[avoid->count++] = obstacles;
    join->sets[join->count++] = &eras[at].sometime;
    if (covers) {
        if (length(era) > 1) join->sets[join->count++] = &eras[at].throughout;
        return;
    }
    int64_t middle = (era.lo + era.hi) / 2;
    find_sets(eras, at + 1, (Span){era.lo, middle}, life, avoid, join);
    find_sets(eras, at + 2 * (int)(middle - era.lo), (Span){middle, era.hi}, life, avoid, join);
}

static int64_t lowest_gap(const Sets *avoid, const Item *item) {
    int cursors[MAX_SETS];
    memset(cursors, 0, avoid->count * sizeof *cursors);
    int64_t offset = 0;
    for (int i = 0, clear = 0; clear < avoid->count; clear++, i = i + 1 < avoid->count ? i + 1 : 0) {
        const Taken *taken = avoid->sets[i];
        for (; cursors[i] < taken->count && taken->spans[cursors[i]].lo < offset + item->size; cursors[i]++) {
            int64_t top = taken->spans[cursors[i]].hi;
            if (top <= offset) continue;
            offset = item->alignment > 1 ? round_up(top, item->alignment) : top;
            clear = 0;
        }
    }
    return offset;
}

int64_t first_fit(const Packing *p, const int *order, int64_t *offsets) {
    Pool *pool = pool_child(p->pool);
    Era *eras = NEW(pool, Era, 2 * (int64_t)p->n_sections);
    int64_t height = 0;
    for (int pinned = 1; pinned >= 0; pinned--)
        for (int i = 0; i < p->n_items; i++) {
            const Item *item = &p->items[order[i]];
            if (item->pinned != pinned) continue;
            Sets avoid, join;
            avoid.count = join.count = 0;
            find_sets(eras, 0, (Span){0, p->n_sections}, item->life, &avoid, &join);
            int64_t offset = offsets[order[i]] = pinned ? item->offset : lowest_gap(&avoid, item);
            for (int set = 0; set < join.count; set++) take(pool, join.sets[set], (Span){offset, offset + item->size});
            height = max64(height, offset + item->size);
        }
    pool_free(pool);
    return height;
}
