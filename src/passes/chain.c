/* Lists the chains that could be stages, with estimates of their time and memory.
 *
 * A chain grows backwards from its last step, so that each longer one costs little more to estimate. The windows are
 * judged at one moment, when that step is half way down; bands.c finds their true sizes for the chains that are taken.
 */
#include <math.h>

#include "passes/memory.h"

enum { BAND_AXES = 3, BAND_SIZES = 6, SMALLEST_BAND = 28, BANDINGS = BAND_AXES * BAND_SIZES * 2 };

/* A step under some banding, as one thread sees it. */
typedef struct {
    double seconds; /* per band */
    double bands;   /* in all */
    int64_t rows, scratch;
    Traffic traffic; /* per band */
} StepCost;

/* What the chain so far does with a storage. */
typedef struct {
    int chain; /* the number of the growth that set this */
    Span read; /* by the bands of the moment */
    int64_t next_read, written;
    bool is_read, by_rows, same_rows;
} Use;

typedef struct {
    Pool *pool;
    const Planner *planner;
    const Machine *machine;
    int64_t *across;           /* the temporary bytes that are live from before each step to it or later */
    StepCost *costs[BANDINGS]; /* by step, as they are wanted */
    Use *uses;                 /* by root id */
    int growths, longest;
    Chains found;
} Search;

typedef struct {
    Chain chain;
    double seconds;                        /* of arithmetic, per thread */
    double weights, reread, activations;   /* bytes per thread */
    int64_t working_set, scratch;          /* per thread */
    int64_t dying, whole, windows, reused; /* bytes of all threads */
    int64_t sink_row, grain;
    bool is_pointwise;
} Growth;

static StepCost estimate_step(const Machine *machine, const Node *step, Banding banding) {
    StepCost cost = {.bands = 1};
    Box band = whole_box(&step->shape);
    if (banding.axis != UNBANDED) {
        int64_t extent = step->shape.dim[banding.axis];
        cost.rows = band_rows(step, banding);
        cost.bands = (double)count_images(step, banding.axis) * (double)extent / (double)cost.rows;
        band = band_box(step, banding.axis, 0, (Span){0, cost.rows});
    }
    if (!banding.is_private) {
        Shape split = choose_split(machine, step, &band, banding.axis);
        band = piece_of(step, &band, &split, 0);
        cost.seconds = machine->threads > 1 ? machine->barrier_seconds : 0;
    }
    Cost offered = step->offer->cost(step, &band);
    cost.seconds += offered.seconds;
    cost.scratch = round_up(offered.scratch, SNUG_ALIGNMENT);
    cost.traffic = traffic_of(step, &band);
    return cost;
}

/* The share of a working set's accesses that leave a cache. */
static double misses(double bytes, int64_t cache) { return fmin(fmax(bytes / (double)cache - 0.5, 0), 1); }

static double seconds_per_byte(const Machine *m, double footprint) {
    double far = misses(footprint, m->shared_cache);
    return (1 - far) / m->shared_bandwidth + far / m->memory_bandwidth;
}

static void record(Search *search, const Growth *g) {
    const Machine *m = search->machine;
    Chain chain = g->chain;
    double share = 1;
    int streams = 1;
    if (chain.banding.is_private) {
        const Node *last = search->planner->main.steps[chain.end - 1];
        chain.quantum = g->is_pointwise ? g->grain : 0;
        int64_t units = count_images(last, chain.banding.axis) *
                        (chain.quantum ? ceil_div(last->shape.dim[chain.banding.axis], g->grain) : 1);
        if (units < 2) return;
        streams = (int)min64(units, m->threads);
        share = (double)ceil_div(units, streams) / (double)units;
    }
    /* Weights are prefetched, which hides most of their cost. */
    double whole = fmin((double)g->whole / m->threads, g->activations * share),
           working_set = (double)(g->working_set + g->scratch);
    double missing = misses(working_set, m->private_cache),
           missing_whole = misses(working_set + whole, m->private_cache);
    chain.seconds = g->seconds * share + (chain.banding.is_private ? m->barrier_seconds : 0) +
                    0.3 * (g->weights + missing * fmax(g->reread * share - g->weights, 0)) *
                        seconds_per_byte(m, g->weights * m->threads) +
                    missing * (g->activations * share - whole) * seconds_per_byte(m, working_set * m->threads) +
                    missing_whole * whole * seconds_per_byte(m, (double)g->whole);
    chain.bytes = search->across[chain.end] + g->dying - g->reused + g->windows * streams + g->scratch * m->threads;
    APPEND(search->pool, search->found.chains, search->found.count, chain);
}

static Use *use_of(Search *search, Growth *g, const Storage *storage) {
    Use *use = &search->uses[storage->root->id];
    if (use->chain == search->growths) return use;
    *use = (Use){search->growths, {INT64_MAX, INT64_MIN}, INT64_MAX, INT64_MIN, .by_rows = true, .same_rows = true};
    g->whole += storage->root->constant ? 0 : storage->bytes;
    if (storage->class == BUFFER_TEMPORARY && storage->last < g->chain.end) g->dying += storage->bytes;
    return use;
}

static void add_cost(Growth *g, const StepCost *cost) {
    g->seconds += cost->seconds * cost->bands;
    g->weights += (double)cost->traffic.weights;
    g->reread += (double)cost->traffic.weights * cost->bands;
    g->activations += (double)cost->traffic.activations * cost->bands;
    g->scratch = max64(g->scratch, cost->scratch);
    g->working_set += cost->traffic.weights + cost->traffic.activations / (g->chain.banding.axis == UNBANDED ? 1 : 2);
}

/* The result of the last step will take the place of a temporary like it whose rows are consumed in time. */
static bool could_be_overwritten(const Search *search, const Growth *g, const Storage *storage) {
    const Planner *p = search->planner;
    const Storage *result = storage_of(p, p->main.steps[g->chain.end - 1]);
    return p->options.planner != SNUG_PLANNER_NONE && storage->class == BUFFER_TEMPORARY &&
           storage->last < g->chain.end && storage->first < g->chain.first &&
           result->root == p->main.steps[g->chain.end - 1] && storage->bytes == result->bytes &&
           same_shape(&storage->root->shape, &result->root->shape);
}

static void add_single(Search *search, int at) {
    const Node *step = search->planner->main.steps[at];
    Growth g = {.chain = {at, at + 1, {UNBANDED}}};
    StepCost cost = estimate_step(search->machine, step, g.chain.banding);
    search->growths++;
    add_cost(&g, &cost);
    use_of(search, &g, storage_of(search->planner, step));
    for (int i = 0; i < step->n_in; i++) {
        const Storage *storage = storage_of(search->planner, step->in[i]);
        use_of(search, &g, storage);
        if (step->offer->overwrites >> i & 1 && could_be_overwritten(search, &g, storage)) g.reused = storage->bytes;
    }
    record(search, &g);
}

static bool can_be_banded(const Planner *p, const Node *step, const Node *last, int axis) {
    if (step->shape.rank < axis + 2 || step->prim == PRIM_PACK || alias_of(p, step)->aligned_axes <= axis ||
        dtypes[step->dtype].bits < 8)
        return false;
    for (int outer = 0; outer < axis; outer++)
        if (step->shape.dim[outer] != last->shape.dim[outer] || step->offer->grain.dim[outer] > 1) return false;
    return axis < 2 || (step->prim != PRIM_CONV && step->prim != PRIM_WINDOW);
}

/* The rows that a step is at, at the moment. It may run ahead of its readers by what a band of its own exceeds theirs.
 */
static Span current_rows(const Node *step, int axis, int64_t rows, const Use *result) {
    int64_t hi = max64(step->shape.dim[axis] / 2, rows);
    if (result->is_read) hi = result->read.hi + max64(rows - (result->next_read - result->read.lo), 0);
    hi = round_up(hi, step->offer->grain.dim[axis]);
    return (Span){hi - rows, hi};
}

static void note_reads(Search *search, Growth *g, const Node *step, Span rows) {
    const Planner *p = search->planner;
    int axis = g->chain.banding.axis;
    for (int i = 0; i < step->n_in; i++) {
        if (step->in[i]->constant) continue;
        Use *use = use_of(search, g, storage_of(p, step->in[i]));
        use->is_read = true;
        use->by_rows = use->by_rows && reads_by_rows(p, step, i, axis);
        if (!use->by_rows) continue;
        Span read = needed_rows(step, i, axis, rows);
        use->read = (Span){min64(use->read.lo, read.lo), max64(use->read.hi, read.hi)};
        use->next_read = min64(use->next_read, needed_rows(step, i, axis, (Span){rows.hi, rows.hi + 1}).lo);
        use->same_rows &= reads_same_rows(step, i, axis);
    }
}

static int64_t reusable_bytes(Search *search, Growth *g) {
    const Planner *p = search->planner;
    const Node *first = p->main.steps[g->chain.first];
    for (int i = 0; i < first->n_in; i++) {
        const Storage *storage = storage_of(p, first->in[i]);
        const Use *use = &search->uses[storage->root->id];
        if (g->chain.end > g->chain.first + 1 && could_be_overwritten(search, g, storage) && use->by_rows &&
            use->next_read >= g->sink_row)
            return storage->bytes;
    }
    return 0;
}

/* Puts one more step in front. False if it cannot be part of the chain. */
static bool grow(Search *search, Growth *g, StepCost *costs) {
    const Planner *p = search->planner;
    int at = --g->chain.first, axis = g->chain.banding.axis;
    const Node *step = p->main.steps[at], *last = p->main.steps[g->chain.end - 1];
    const Storage *storage = storage_of(p, step);
    if (!can_be_banded(p, step, last, axis)) return false;
    Use *result = use_of(search, g, storage);
    if (!result->by_rows) return false;
    if (!costs[at].rows) costs[at] = estimate_step(search->machine, step, g->chain.banding);
    add_cost(g, &costs[at]);

    Span rows = current_rows(step, axis, costs[at].rows, result);
    int64_t extent = step->shape.dim[axis], grain = step->offer->grain.dim[axis];
    if (step == last) g->sink_row = rows.hi;
    g->is_pointwise &=
        result->same_rows && extent == last->shape.dim[axis] && max64(grain, g->grain) % min64(grain, g->grain) == 0;
    g->grain = max64(g->grain, grain);
    result->written = max64(result->written, rows.hi);
    if (storage->first == at && is_windowed(storage, &g->chain)) {
        int64_t window = min64(result->written - min64(result->read.lo, rows.lo), extent),
                row = row_bytes(storage, axis);
        g->dying -= storage->bytes;
        g->whole -= storage->bytes;
        g->windows += window * row;
        /* Each band slides the rest of the window to its front. */
        double slid =
            (double)((window - costs[at].rows) * row) / (g->chain.banding.is_private ? 1 : search->machine->threads);
        if (slid > 0 && window < extent)
            g->seconds += costs[at].bands * (slid / search->machine->shared_bandwidth +
                                             (g->chain.banding.is_private ? 0 : search->machine->barrier_seconds));
    }
    note_reads(search, g, step, rows);
    g->reused = reusable_bytes(search, g);
    return true;
}

/* Whether the last step has more than one band, and the axis is not one that an earlier banding already stood for. */
static bool is_worth_trying(const Node *last, Banding banding) {
    if (last->shape.rank < banding.axis + 2 || last->shape.dim[banding.axis] == 1) return false;
    Banding smaller = {banding.axis, banding.pixels / 2};
    bool repeats = banding.pixels > SMALLEST_BAND && band_rows(last, smaller) == last->shape.dim[banding.axis];
    return !repeats && (banding.is_private || count_images(last, banding.axis) > 1 ||
                        band_rows(last, banding) < last->shape.dim[banding.axis]);
}

static void add_chains(Search *search, int end) {
    enum { TOO_SMALL = 8 << 10 }; /* such tensors are no burden on arena or cache */
    const Sequence *main = &search->planner->main;
    int threads = search->machine->threads;
    for (int i = 0; i < BANDINGS; i++) {
        Banding banding = {i / 2 / BAND_SIZES, SMALLEST_BAND << i / 2 % BAND_SIZES, i % 2};
        if (!banding.is_private) banding.pixels *= threads;
        if ((banding.is_private && threads == 1) || !is_worth_trying(main->steps[end - 1], banding)) continue;
        if (!search->costs[i]) search->costs[i] = NEW(search->pool, StepCost, main->count);
        Growth g = {.chain = {end, end, banding}, .grain = 1, .is_pointwise = true};
        search->growths++;
        while (g.chain.first > max64(end - search->longest, 0) && grow(search, &g, search->costs[i])) {
            if (g.whole + g.windows < TOO_SMALL) break;
            if (banding.is_private && !g.is_pointwise && count_images(main->steps[end - 1], banding.axis) == 1) break;
            record(search, &g);
        }
    }
}

Chains find_chains(Pool *pool, const Planner *p) {
    enum { BUDGET = 1 << 16 }; /* of steps times length, which keeps huge graphs quick */
    int count = p->main.count;
    Search search = {pool,
                     p,
                     &p->options.machine,
                     NEW(pool, int64_t, count + 1),
                     .uses = NEW(pool, Use, p->graph->n_nodes),
                     .longest = (int)clamp64(BUDGET / max64(count, 1), 3, MAX_CHAIN)};
    EACH_NODE (node, p->graph) {
        const Storage *storage = storage_of(p, node);
        if (storage->root != node || node->constant || storage->class != BUFFER_TEMPORARY || storage->first < 0)
            continue;
        search.across[storage->first + 1] += storage->bytes;
        search.across[storage->last + 1] -= storage->bytes;
    }
    for (int end = 1; end <= count; end++) {
        search.across[end] += search.across[end - 1];
        add_single(&search, end - 1);
        if (!p->options.no_chains) add_chains(&search, end);
    }
    return search.found;
}
