/* Greedy placement, in close to linear time however many items are live at once. */
#include "passes/memory/packing.h"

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
    int64_t offset = item->pinned ? item->offset : 0;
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

void first_fit(const Packing *p, const int *order, int64_t *offsets) {
    Pool *pool = pool_child(p->pool);
    Era *eras = NEW(pool, Era, 2 * (int64_t)p->n_sections);
    for (int pinned = 1; pinned >= 0; pinned--)
        for (int i = 0; i < p->n_items; i++) {
            const Item *item = &p->items[order[i]];
            if (item->pinned != pinned) continue;
            Sets avoid, join;
            avoid.count = join.count = 0;
            find_sets(eras, 0, (Span){0, p->n_sections}, item->life, &avoid, &join);
            int64_t offset = offsets[order[i]] = lowest_gap(&avoid, item);
            if (pinned && offset != item->offset)
                fail(pool, SNUG_INVALID, "impossible: the buffer in row %d is pinned over another",
                     p->source[order[i]] + 1);
            for (int set = 0; set < join.count; set++) take(pool, join.sets[set], (Span){offset, offset + item->size});
        }
    pool_free(pool);
}
