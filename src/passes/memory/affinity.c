/* Walks through the stages with a coarse map of who wrote what. The tenants that are born in each are lifted out and
 * put back, largest first, where their owners have been most. If one no longer fits, they all stay. */
#include "passes/memory/affinity.h"

#include <stdlib.h>

#include "passes/memory/packing.h"

enum { MOST_CELLS = 512, NOBODY = -1 };

typedef struct {
    int owner;
    int64_t written; /* by the clock */
} Cell;

typedef struct {
    const Machine *machine;
    Tenant *tenants;
    int count;
    int64_t arena_bytes, cell_bytes;
    int64_t clock; /* counts the bytes that have died */
    int n_cells;
    Cell cells[MOST_CELLS];
    bool *is_lifted;
    Span *taken;
    int (*worth)[MOST_CELLS + 1]; /* by stripe: of the cells before each one, to its owner */
} Map;

static int64_t cell_at(const Map *m, int64_t offset) {
    return min64((offset + m->cell_bytes / 2) / m->cell_bytes, m->n_cells);
}

static Span stripe_cells(const Map *m, const Tenant *t, int64_t offset, int stripe) {
    int64_t bytes = t->place.size / t->owners;
    return (Span){cell_at(m, offset + stripe * bytes), cell_at(m, offset + (stripe + 1) * bytes)};
}

static void vacate(Map *m, const Tenant *t) {
    m->clock += t->place.size;
    for (int stripe = 0; stripe < t->owners; stripe++) {
        Span cells = stripe_cells(m, t, t->place.offset, stripe);
        for (int64_t i = cells.lo; i < cells.hi; i++) m->cells[i] = (Cell){t->first_owner + stripe, m->clock};
    }
}

/* Best are a thread's own cells that are still in its cache. */
static int worth_of(const Map *m, Cell cell, int owner) {
    enum { FOREIGN = 0, UNOWNED = 2, OWN = 4, WARM = 5 };
    if (cell.owner != owner) return cell.owner == NOBODY || cell.owner == all_threads(m->machine) ? UNOWNED : FOREIGN;
    return m->clock - cell.written < m->machine->private_cache * m->machine->threads / 2 ? WARM : OWN;
}

static void weigh_cells(Map *m, const Tenant *t) {
    for (int stripe = 0; stripe < t->owners; stripe++)
        for (int i = 0; i < m->n_cells; i++)
            m->worth[stripe][i + 1] = m->worth[stripe][i] + worth_of(m, m->cells[i], t->first_owner + stripe);
}

typedef struct {
    int64_t offset;
    double worth; /* per cell */
} Spot;

static void try_spot(const Map *m, const Tenant *t, int64_t offset, double bonus, Spot *best) {
    int64_t worth = 0, count = 0;
    for (int stripe = 0; stripe < t->owners; stripe++) {
        Span cells = stripe_cells(m, t, offset, stripe);
        cells.lo = min64(cells.lo, m->n_cells - 1);
        cells.hi = max64(cells.hi, cells.lo + 1);
        worth += m->worth[stripe][cells.hi] - m->worth[stripe][cells.lo];
        count += length(cells);
    }
    Spot spot = {offset, (double)worth / (double)count + bonus};
    if (spot.worth > best->worth) *best = spot;
}

static int compare_spans(const void *a, const void *b) {
    return (((const Span *)a)->lo > ((const Span *)b)->lo) - (((const Span *)a)->lo < ((const Span *)b)->lo);
}

/* The bytes of those that are live with `t`, in order, and then the arena's end. */
static int find_taken(Map *m, const Tenant *t) {
    int count = 0;
    for (int i = 0; i < m->count; i++) {
        const Buffer *other = &m->tenants[i].place;
        if (!m->is_lifted[i] && other->first <= t->place.last && t->place.first <= other->last)
            m->taken[count++] = (Span){other->offset, other->offset + other->size};
    }
    qsort(m->taken, count, sizeof *m->taken, compare_spans);
    m->taken[count] = (Span){m->arena_bytes, m->arena_bytes};
    return count + 1;
}

/* The ends of a gap are preferred, since they leave it whole. */
static bool put_back(Map *m, Tenant *t) {
    const double at_end = 0.05;
    Spot best = {-1, -1};
    weigh_cells(m, t);
    int64_t lo = 0;
    for (int i = 0, count = find_taken(m, t); i < count; lo = max64(lo, m->taken[i++].hi)) {
        int64_t hi = m->taken[i].lo - t->place.size;
        if (hi < lo) continue;
        try_spot(m, t, lo, at_end, &best);
        try_spot(m, t, hi, at_end, &best);
        for (int64_t offset = round_up(lo, m->cell_bytes); offset < hi; offset += m->cell_bytes)
            try_spot(m, t, offset, 0, &best);
    }
    t->place.offset = best.offset;
    return best.offset >= 0;
}

static void move_newborn(Map *m, const int *born, int count, int64_t *offsets) {
    bool fit = true;
    for (int i = 0; i < count; i++) {
        offsets[i] = m->tenants[born[i]].place.offset;
        m->is_lifted[born[i]] = true;
    }
    for (int i = 0; i < count; i++) {
        fit = fit && put_back(m, &m->tenants[born[i]]);
        m->is_lifted[born[i]] = false;
    }

    for (int i = 0; i < count && !fit; i++) m->tenants[born[i]].place.offset = offsets[i];
}

/* The tenants by their first stage, and then largest first; or by their last. */
static const int *in_order(Pool *pool, const Tenant *tenants, int count, bool by_birth) {
    int64_t *keys = NEW(pool, int64_t, count);
    for (int i = 0; i < count; i++) keys[i] = by_birth ? tenants[i].place.size : 0;
    const int *by_size = falling_order(pool, keys, count);
    for (int i = 0; i < count; i++) keys[i] = -(by_birth ? tenants[by_size[i]].place.first : tenants[i].place.last);
    int *order = falling_order(pool, keys, count);
    for (int i = 0; i < count; i++) order[i] = by_size[order[i]];
    return order;
}

static void walk_stages(Map *m, const int *births, const int *deaths, int64_t *offsets) {
    for (int stage = 0, born = 0, dead = 0; dead < m->count; stage++) {
        int first = born;
        while (born < m->count && m->tenants[births[born]].place.first == stage) born++;
        move_newborn(m, births + first, born - first, offsets);
        while (dead < m->count && m->tenants[deaths[dead]].place.last == stage) vacate(m, &m->tenants[deaths[dead++]]);
    }
}

void keep_with_owners(Pool *parent, Tenant *tenants, int count, int64_t arena_bytes, const Machine *machine) {
    enum { MOST_TENANTS = 2048, ROUNDS = 2 }; /* the second knows what the run before left */
    enum { BUDGET = 1 << 16 };                /* of tenants times cells */
    if (count > MOST_TENANTS || !arena_bytes) return;
    Pool *pool = pool_child(parent);
    int n_cells = (int)min64(BUDGET / count, MOST_CELLS);
    Map m = {machine,
             tenants,
             count,
             arena_bytes,
             round_up(ceil_div(arena_bytes, n_cells), SNUG_ALIGNMENT),
             .n_cells = n_cells,
             .is_lifted = NEW(pool, bool, count),
             .taken = NEW(pool, Span, count + 1),
             .worth = (void *)NEW(pool, int, (MOST_CELLS + 1) * machine->threads)};
    for (int i = 0; i < n_cells; i++) m.cells[i].owner = NOBODY;
    const int *births = in_order(pool, tenants, count, true), *deaths = in_order(pool, tenants, count, false);
    int64_t *offsets = NEW(pool, int64_t, count);
    for (int round = 0; round < ROUNDS; round++) walk_stages(&m, births, deaths, offsets);
    pool_free(pool);
}
