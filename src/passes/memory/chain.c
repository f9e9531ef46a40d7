/* Lists the chains that could be stages, with estimates of their time and memory.
 *
 * A chain grows backwards from its last step, so that each longer one costs little more to estimate. The windows are
 * judged at one moment, when that step is half way down, and private streams by the two that meet at the first seam.
 * bands.c finds the true sizes for the chains that are taken. */
#include <math.h>

#include "passes/memory/planner.h"

enum { BAND_AXES = 3, BAND_SIZES = 6, SMALLEST_BAND = 28, BANDINGS = BAND_AXES * BAND_SIZES * 2, SIDES = 2 };

/* One band of a step, as one thread sees it. */
typedef struct {
    int64_t rows, scratch;
    double seconds, wait_seconds;
    Traffic traffic;
} BandCost;

/* What the chain so far does with a storage. */
typedef struct {
    int growth; /* the one that set this */
    bool is_read, by_rows;
    Span read; /* by the bands of the moment */
    int64_t next_read, written;
    Span demand[SIDES];
} Use;

typedef struct {
    Pool *pool;
    const Planner *planner;
    const Machine *machine;
    int64_t *across;           /* the temporary bytes that are live from before each step to it or later */
    BandCost *costs[BANDINGS]; /* by step, as they are wanted */
    Use *uses;                 /* by root id */
    int growths, longest;
    Chains found;
} Search;

/* The work of one thread. */
typedef struct {
    Span rows;                         /* of the last step, in the image at the seam */
    double images;                     /* that it does besides */
    double warm_seconds, cold_seconds; /* with the weights in its cache after the first band, and without */
    double activations;                /* bytes */
} Side;

typedef struct {
    Chain chain;
    int streams;
    Side sides[SIDES];
    int latest_start;                      /* for streams to overlap only in windows */
    int64_t working_set, scratch;          /* bytes per thread */
    int64_t dying, whole, windows, reused; /* bytes of all threads, but windows per stream */
    int64_t sink_row;
} Growth;

static BandCost estimate_band(const Planner *p, const Node *step, Banding banding) {
    const Machine *machine = &p->options.machine;
    BandCost cost = {.rows = 1};
    if (banding.axis != UNBANDED) cost.rows = band_rows(step, banding);
    if (banding.is_private && count_images(step, banding.axis) == 1)
        cost.rows = min64(cost.rows, length(stream_rows(step, banding.axis, 0, machine->threads)));
    Box band = band_box(step, banding.axis, 0, (Span){0, cost.rows});
    if (!banding.is_private && machine->threads > 1) {
        Split split = choose_split(p, step, &band, banding.axis);
        band = piece_of(step, &band, &split.pieces, 0);
        cost.wait_seconds = machine->barrier_seconds + split.wait_seconds;
    }
    Cost offered = step->offer->cost(step, &band);
    cost.seconds = offered.seconds + machine->task_seconds;
    cost.scratch = round_up(offered.scratch, SNUG_ALIGNMENT);
    cost.traffic = traffic_of(step, &band);
    return cost;
}

static void add_bands(const Planner *p, Side *side, const BandCost *cost, double bands) {
    double cold = with_weights(p, cost->seconds, (double)cost->traffic.weights) + cost->wait_seconds;
    side->cold_seconds += bands * cold;
    side->warm_seconds += fmin(bands, 1) * cold + fmax(bands - 1, 0) * (cost->seconds + cost->wait_seconds);
    side->activations += bands * (double)cost->traffic.activations;
}

static void add_footprint(Growth *g, const BandCost *cost) {
    g->scratch = max64(g->scratch, cost->scratch);
    g->working_set += cost->traffic.weights + cost->traffic.activations / (g->chain.banding.axis == UNBANDED ? 1 : 2);
}

/* The share of a working set's accesses that leave a cache. */
static double misses(double bytes, int64_t cache) { return fmin(fmax(bytes / (double)cache - 0.5, 0), 1); }

static double seconds_per_byte(const Machine *m, double footprint) {
    double far = misses(footprint, m->shared_cache);
    return (1 - far) / m->shared_bandwidth + far / m->memory_bandwidth;
}

static double seconds_of(const Machine *m, const Growth *g, const Side *side) {
    double whole = fmin((double)g->whole / m->threads, side->activations),
           working_set = (double)(g->working_set + g->scratch);
    double missing = misses(working_set, m->private_cache),
           missing_whole = misses(working_set + whole, m->private_cache);
    double seconds = side->warm_seconds + missing * (side->cold_seconds - side->warm_seconds) +
                     missing * (side->activations - whole) * seconds_per_byte(m, working_set * m->threads) +
                     missing_whole * whole * seconds_per_byte(m, (double)g->whole);
    /* A whole tensor lands on memory that other threads may have used last. */
    seconds += 0.5 * whole * (1 - 1.0 / m->threads) / (2 * m->peer_bandwidth);
    if (g->chain.banding.is_private) return seconds + m->barrier_seconds;
    /* Threads that share each band trade rows for columns on the way in and out. */
    return g->chain.banding.axis == UNBANDED ? seconds : seconds + whole * (1 - 1.0 / m->threads) / m->peer_bandwidth;
}

static void record(Search *search, const Growth *g) {
    Chain chain = g->chain;
    chain.seconds = fmax(seconds_of(search->machine, g, &g->sides[0]), seconds_of(search->machine, g, &g->sides[1]));
    chain.bytes = search->across[chain.end] + g->dying - g->reused + g->windows * g->streams +
                  g->scratch * search->machine->threads;
    APPEND(search->pool, search->found.chains, search->found.count, chain);
}

static Use *use_of(Search *search, Growth *g, const Storage *storage) {
    Use *use = &search->uses[storage->root->id];
    if (use->growth == search->growths) return use;
    *use = (Use){search->growths, .by_rows = true, NO_SPAN, INT64_MAX, INT64_MIN, {NO_SPAN, NO_SPAN}};
    g->whole += storage->root->constant ? 0 : storage->bytes;
    if (storage->class == BUFFER_TEMPORARY && storage->last < g->chain.end) g->dying += storage->bytes;
    return use;
}

/* The result of the last step will take the place of a temporary like it whose rows are consumed in time. */
static bool could_be_overwritten(const Planner *p, const Growth *g, const Storage *storage) {
    const Storage *result = storage_of(p, p->main.steps[g->chain.end - 1]);
    return p->options.planner != SNUG_PLANNER_NONE && storage->class == BUFFER_TEMPORARY &&
           storage->last < g->chain.end && storage->first < g->chain.first &&
           result->root == p->main.steps[g->chain.end - 1] && storage->bytes == result->bytes &&
           (result->root->prim == PRIM_ATTENTION || same_shape(&storage->root->shape, &result->root->shape));
}

static void add_single(Search *search, int at) {
    const Planner *p = search->planner;
    const Node *step = p->main.steps[at];
    Growth g = {.chain = {at, at + 1, {UNBANDED}}};
    BandCost cost = estimate_band(p, step, g.chain.banding);
    search->growths++;
    add_bands(p, &g.sides[0], &cost, 1);
    add_footprint(&g, &cost);
    use_of(search, &g, storage_of(p, step));
    for (int i = 0; i < step->n_in; i++) {
        const Storage *storage = storage_of(p, step->in[i]);
        use_of(search, &g, storage);
        if (step->offer->overwrites >> i & 1 && could_be_overwritten(p, &g, storage)) g.reused = storage->bytes;
    }
    record(search, &g);
}

/* An output is never a window, so its channels may lie apart, if their planes are large enough to cut. */
static bool is_output_in_planes(const Planner *p, const Node *step, int axis) {
    enum { SMALLEST_PLANE = 128 };
    const Storage *storage = storage_of(p, step);
    return storage->class == BUFFER_OUTPUT && storage->root == step &&
           step->strides.dim[axis] * step->shape.dim[axis] >= SMALLEST_PLANE;
}

static bool has_limit(const Planner *p) { return p->options.arena_limit || p->options.memory_limit; }

/* Bands of a piece would save little more, so only a limit makes them worth trying. */
static bool can_be_banded(const Planner *p, const Node *step, const Node *last, int axis) {
    if (step->is_piece && !has_limit(p)) return false;
    if (step->shape.rank < axis + 2 || step->prim == PRIM_PACK || dtypes[step->dtype].bits < 8) return false;
    if (alias_of(p, step)->aligned_axes <= axis && !is_output_in_planes(p, step, axis)) return false;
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

static void note_reads(Search *search, Growth *g, const Node *step, Span rows, const Span *ranges) {
    const Planner *p = search->planner;
    int axis = g->chain.banding.axis;
    for (int i = 0; i < step->n_in; i++) {
        if (step->in[i]->constant) continue;
        Use *use = use_of(search, g, storage_of(p, step->in[i]));
        use->is_read = true;
        use->by_rows = use->by_rows && reads_by_rows(p, step, i, axis);
        if (!use->by_rows) continue;
        use->read = hull(use->read, needed_rows(step, i, axis, rows));
        use->next_read = min64(use->next_read, needed_rows(step, i, axis, (Span){rows.hi, rows.hi + 1}).lo);
        for (int side = 0; side < SIDES; side++)
            if (length(ranges[side]))
                use->demand[side] = hull(use->demand[side], needed_rows(step, i, axis, ranges[side]));
    }
}

static int64_t reusable_bytes(const Search *search, const Growth *g) {
    const Planner *p = search->planner;
    const Node *first = p->main.steps[g->chain.first], *last = p->main.steps[g->chain.end - 1];
    for (int i = 0; i < first->n_in; i++) {
        const Storage *storage = storage_of(p, first->in[i]);
        const Use *use = &search->uses[storage->root->id];
        bool in_time = first == last ? first->offer->overwrites >> i & 1 : use->next_read >= g->sink_row;
        if (!could_be_overwritten(p, g, storage) || !use->by_rows || !in_time) continue;
        for (int side = 0; side < SIDES; side++)
            in_time &= contains(g->sides[side].rows, demanded_rows(last, g->chain.banding.axis, use->demand[side]));
        if (in_time) return storage->bytes;
    }
    return 0;
}

static void add_window(const Machine *m, Growth *g, const Storage *storage, int64_t rows, BandCost *cost, bool slides) {
    int64_t row = row_bytes(storage, g->chain.banding.axis);
    g->dying -= storage->bytes;
    g->whole -= storage->bytes;
    g->windows += rows * row;
    if (!slides || rows <= cost->rows) return;
    double slid = (double)((rows - cost->rows) * row) / (3 * m->shared_bandwidth); /* in its own cache */
    cost->wait_seconds += g->chain.banding.is_private ? slid : slid / m->threads + m->barrier_seconds;
}

/* Puts one more step in front. False if it cannot be part of the chain. */
static bool grow(Search *search, Growth *g, BandCost *costs) {
    const Planner *p = search->planner;
    int at = --g->chain.first, axis = g->chain.banding.axis;
    const Node *step = p->main.steps[at], *last = p->main.steps[g->chain.end - 1];
    const Storage *storage = storage_of(p, step);
    if (!can_be_banded(p, step, last, axis)) return false;
    Use *result = use_of(search, g, storage);
    if (!result->by_rows) return false;
    if (!costs[at].rows) costs[at] = estimate_band(p, step, g->chain.banding);
    BandCost cost = costs[at];

    bool stays_inside = storage->class == BUFFER_TEMPORARY && storage->last < g->chain.end;
    Span ranges[SIDES], rows = current_rows(step, axis, cost.rows, result);
    for (int side = 0; side < SIDES; side++) {
        Span owned = owned_rows(step, last, axis, g->sides[side].rows),
             demanded = demanded_rows(step, axis, result->demand[side]);
        if (!contains(owned, demanded) && !stays_inside) return false;
        if (!contains(owned, demanded)) g->latest_start = (int)min64(g->latest_start, storage->first);
        ranges[side] = stays_inside ? demanded : owned;
    }
    if (step == last) g->sink_row = rows.hi;
    result->written = max64(result->written, rows.hi);
    if (stays_inside && storage->first == at) {
        int64_t most = g->sides[0].images + g->sides[1].images > 0 ? step->shape.dim[axis]
                                                                   : max64(length(ranges[0]), length(ranges[1]));
        int64_t window = result->written - min64(result->read.lo, rows.lo);
        add_window(search->machine, g, storage, min64(window, most), &cost, window < most);
    }
    for (int side = 0; side < SIDES; side++)
        add_bands(p, &g->sides[side], &cost,
                  (g->sides[side].images * (double)step->shape.dim[axis] + (double)length(ranges[side])) /
                      (double)cost.rows);
    add_footprint(g, &cost);
    note_reads(search, g, step, rows, ranges);
    g->reused = reusable_bytes(search, g);
    return true;
}

static Growth start_growth(Search *search, int end, Banding banding) {
    const Node *last = search->planner->main.steps[end - 1];
    Growth g = {{end, end, banding},
                banding.is_private ? count_streams(search->planner, last, banding.axis) : 1,
                .latest_start = end};
    int64_t extent = last->shape.dim[banding.axis];
    for (int side = 0; side < SIDES; side++) {
        Span all = stream_rows(last, banding.axis, (int)min64(side, g.streams - 1), g.streams);
        int64_t top = round_down(side ? all.lo : all.hi - 1, extent);
        Span rows = {max64(all.lo - top, 0), min64(all.hi - top, extent)};
        g.sides[side] = (Side){rows, (double)(length(all) - length(rows)) / (double)extent};
    }
    search->growths++;
    return g;
}

/* Skips what would be the last step whole, or the same as with smaller bands. */
static bool is_worth_trying(const Planner *p, const Node *last, Banding banding) {
    if (last->shape.rank < banding.axis + 2 || last->shape.dim[banding.axis] == 1) return false;
    int64_t extent = last->shape.dim[banding.axis];
    if (banding.pixels > SMALLEST_BAND && band_rows(last, (Banding){banding.axis, banding.pixels / 2}) == extent)
        return false;
    if (banding.is_private) return count_streams(p, last, banding.axis) > 1;
    return count_images(last, banding.axis) > 1 || band_rows(last, banding) < extent;
}

/* Once its bands are far too large for any cache, a longer chain is no faster. It may still be smaller. */
static bool is_futile(const Search *search, const Growth *g) {
    return !has_limit(search->planner) &&
           g->working_set > max64(2 * search->machine->shared_cache, search->across[g->chain.first]);
}

/* Between parts that are joined along many axes, each band leaves many fragments for the verifier to follow. */
static int64_t band_weight(const Planner *p, const Node *step) {
    enum { MANY_AXES = 3, FRAGMENTS = 128 };
    return __builtin_popcount(storage_of(p, step)->joined_axes) >= MANY_AXES ? FRAGMENTS : 1;
}

static void add_chains(Search *search, int end) {
    enum { TOO_SMALL = 8 << 10 };  /* such tensors are no burden on arena or cache */
    enum { MOST_BANDS = 1 << 18 }; /* each is a task in the plan */
    const Sequence *main = &search->planner->main;
    for (int i = 0; i < BANDINGS; i++) {
        if (search->longest < BAND_SIZES && i / 2 % BAND_SIZES % 3) continue; /* a huge graph tries fewer sizes */
        Banding banding = {i / 2 / BAND_SIZES, SMALLEST_BAND << i / 2 % BAND_SIZES, i % 2};
        if (!banding.is_private) banding.pixels *= search->machine->threads;
        if (!is_worth_trying(search->planner, main->steps[end - 1], banding)) continue;
        if (!search->costs[i]) search->costs[i] = NEW(search->pool, BandCost, main->count);
        Growth g = start_growth(search, end, banding);
        for (int64_t bands = 0;
             g.chain.first > max64(end - search->longest, 0) && grow(search, &g, search->costs[i]);) {
            const Node *step = main->steps[g.chain.first];
            bands += count_images(step, banding.axis + 1) / search->costs[i][g.chain.first].rows *
                     band_weight(search->planner, step);
            if (g.whole + g.windows < TOO_SMALL || bands > MOST_BANDS) break;
            if (g.chain.first <= g.latest_start) record(search, &g);
            if (is_futile(search, &g)) break;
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
        if (!p->options.no_chains && (has_limit(p) || !p->main.steps[end - 1]->is_piece)) add_chains(&search, end);
    }
    return search.found;
}
