/* Finds a caller's buffers that overlap, by sorting them: in time n log n, and without allocating. */
#include <utlist.h>

#include "api/program.h"
#include "base/fork.h"

enum { FEW_PORTS = 32 };

typedef struct Extent {
    uintptr_t start, end;
    const Port *port; /* NULL for the arena */
    bool is_written;
    struct Extent *next;
} Extent;

struct Extents {
    pthread_mutex_t *lock;
    Extent *all;
};

static int count_buffers(const Graph *g) { return g->n_inputs + g->n_outputs + 1; }

const Extents *room_for_extents(Pool *pool, const Graph *g) {
    if (count_buffers(g) <= FEW_PORTS) return NULL;
    return pool_copy(pool, &(Extents){new_lock(pool), NEW(pool, Extent, count_buffers(g))}, 1, sizeof(Extents));
}

static Extent extent_of(const void *data, int64_t bytes, const Port *port, bool is_written) {
    return (Extent){(uintptr_t)data, (uintptr_t)data + bytes, port, is_written};
}

/* An input in the buffer of its pair's output is left out: the output stands for both. */
static Extent *list_extents(const Execution *x, Extent *all) {
    const Graph *g = x->plan->graph;
    Extent *next = all, *list = NULL;
    for (int i = 0; i < g->n_inputs; i++)
        *next++ = extent_of(x->inputs[i], g->inputs[i].tensor.constant ? 0 : g->inputs[i].bytes, &g->inputs[i], false);
    for (int i = 0; i < g->n_outputs; i++)
        *next++ = extent_of(x->outputs[i], g->outputs[i].bytes, &g->outputs[i], true);
    *next++ = extent_of(x->arena, x->plan->main.arena_bytes, NULL, true);
    for (int i = 0; i < x->plan->n_pairs; i++) {
        snug_inplace_pair pair = x->plan->pairs[i];
        if (x->inputs[pair.input] == x->outputs[pair.output]) all[pair.input] = (Extent){0};
    }
    for (Extent *e = all; e < next; e++)
        if (e->end > e->start) LL_PREPEND(list, e);
    return list;
}

static int compare_starts(const Extent *a, const Extent *b) { return (a->start > b->start) - (a->start < b->start); }

static snug_status report_overlap(const Extent *a, const Extent *b, snug_error *error) {
    if (!b->port || !a->is_written) SWAP(a, b);
    if (!a->port)
        return report(error, SNUG_INVALID, "%s '%s' overlaps the arena", b->is_written ? "output" : "input",
                      b->port->tensor.name);
    return report(error, SNUG_INVALID, "output '%s' overlaps '%s', and they are no in-place pair", a->port->tensor.name,
                  b->port->tensor.name);
}

static snug_status find_overlap(const Execution *x, Extent *all, snug_error *error) {
    Extent *list = list_extents(x, all);
    LL_SORT(list, compare_starts);
    /* A written extent overlaps none before it, so it reaches furthest until another starts beyond it. */
    for (const Extent *e = list, *furthest = NULL; e; e = e->next) {
        if (furthest && e->start < furthest->end && (e->is_written || furthest->is_written))
            return report_overlap(e, furthest, error);
        if (!furthest || e->end > furthest->end) furthest = e;
    }
    return SNUG_OK;
}

snug_status check_overlaps(const Execution *x, const Extents *room, snug_error *error) {
    Extent few[FEW_PORTS];
    if (!room) return find_overlap(x, few, error);
    pthread_mutex_lock(room->lock);
    snug_status status = find_overlap(x, room->all, error);
    pthread_mutex_unlock(room->lock);
    return status;
}
