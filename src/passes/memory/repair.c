/* Lowers a long placement one spot at a time. Each choice of a search looks at all of its problem, so one search takes
 * quadratic time; but most of a greedy placement is low enough already, and only the rest needs one. */
#include "passes/memory/packing.h"

enum { NARROWEST_MARGIN = 32, WIDEST_MARGIN = 512 /* sections */, DIVES = 25 };

typedef struct {
    const Packing *packing;
    int64_t capacity, *work, *offsets;
    int oldest; /* no earlier item is live near the spot or after it */
} Repair;

/* The items that are live in the window. Those that are also live outside stay where they are, and what they have
 * above the capacity is left to another window. */
static int gather(const Repair *r, Span window, Item *items, int *source) {
    const Packing *p = r->packing;
    int count = 0;
    for (int i = r->oldest; i < p->n_items && p->items[i].life.lo < window.hi; i++, --*r->work) {
        Item item = p->items[i];
        if (!contains(window, item.life)) {
            item.pinned = true;
            item.offset = r->offsets[i];
            item.size = min64(item.size, r->capacity - item.offset);
            item.life = (Span){max64(item.life.lo, window.lo), min64(item.life.hi, window.hi)};
        }
        if (item.size <= 0 || item.life.lo >= item.life.hi) continue;
        source[count] = i;
        items[count++] = item;
    }
    return count;
}

static bool place_anew(const Repair *r, Span window, Item *items, int *source) {
    Pool *pool = pool_child(r->packing->pool);
    Packing part = make_packing(pool, items, gather(r, window, items, source));
    int64_t *offsets = NEW(pool, int64_t, part.n_items), share = min64(*r->work, DIVES * dive_work(&part));
    *r->work -= share;
    bool fits = can_search(&part, share) && search_packing(&part, r->capacity, &share, offsets) == FITS;
    *r->work += share;
    for (int i = 0; fits && i < part.n_items; i++) r->offsets[source[part.source[i]]] = offsets[i];
    pool_free(pool);
    return fits;
}

bool repair_packing(const Packing *p, int64_t capacity, int64_t *work, int64_t *offsets) {
    Pool *pool = pool_child(p->pool);
    Repair r = {p, capacity, work, offsets};
    Item *items = NEW(pool, Item, p->n_items);
    int *source = NEW(pool, int, p->n_items);
    bool fits = true;
    for (int i = 0; fits && i < p->n_items; i++) {
        Span life = p->items[i].life;
        while (p->items[r.oldest].life.hi <= life.lo - WIDEST_MARGIN) r.oldest++;
        fits = offsets[i] + p->items[i].size <= capacity;
        for (int margin = NARROWEST_MARGIN; !fits && margin <= WIDEST_MARGIN && length(life) <= WIDEST_MARGIN;
             margin *= 2)
            fits = place_anew(&r, (Span){life.lo - margin, life.hi + margin}, items, source);
    }
    pool_free(pool);
    return fits;
}
