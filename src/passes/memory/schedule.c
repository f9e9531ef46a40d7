/* Any stretch of a valid order can be rearranged without changing what is live at its ends. So the order is cut into
 * stretches, and each is searched by dynamic programming over the sets of finished jobs. */
#include "passes/memory/schedule.h"

#include <stdlib.h>

#include "passes/memory/packing.h"

enum {
    STRETCH = 64,          /* jobs, so that a set of them is a word */
    WIDEST_BEAM = 256,     /* sets of each size: all there are in a region of ten jobs, or of a few long branches */
    BEAM_BUDGET = 1 << 16, /* jobs times beam width */
};

/* The memory of a step with its views, or of a concatenation with its parts. Live from its first job to its last. */
typedef struct {
    int64_t bytes;   /* 0 if it is not temporary */
    int first, last; /* places in the order */
    uint64_t jobs;   /* of the stretch that is being searched */
} Store;

/* A step or a concatenation that runs every time. */
typedef struct {
    Value node;
    Store **stores; /* all that it touches, its own first, each once */
    bool *reusable; /* for each of them: the result may take its place if it dies here */
    int n_stores;
    int at;
} Job;

typedef struct {
    Pool *pool;
    const Graph *g;
    Job **job_of; /* by node id: the job that a node is, or is a view of */
    Job **order;
    int n_jobs;
    int64_t *before, *during; /* live bytes, by place in the order */
    int64_t floor;            /* what the largest job needs alone: there is no use in going lower anywhere */
} Schedule;

/* ---- Jobs and their memory ---- */

static Store **find_stores(const Schedule *s) {
    const Graph *g = s->g;
    Store **store_of = NEW(s->pool, Store *, g->n_nodes); /* by the id of a job's node */
    for (int i = s->n_jobs - 1; i >= 0; i--) {
        Value node = s->order[i]->node;
        if (!store_of[node->id]) store_of[node->id] = pool_copy(s->pool, &(Store){node_bytes(node)}, 1, sizeof(Store));
        for (int k = 0; node->prim == PRIM_CONCAT && k < node->n_in; k++) {
            const Job *part = s->job_of[node->in[k]->id];
            if (part) store_of[part->node->id] = store_of[node->id];
        }
    }
    for (int i = 0; i < g->n_outputs; i++) {
        const Job *job = s->job_of[g->outputs[i].value->id];
        if (job) store_of[job->node->id]->bytes = 0;
    }
    return store_of;
}

static void list_stores(const Schedule *s, Job *job, Store **store_of) {
    Value node = job->node;
    job->stores = NEW(s->pool, Store *, node->n_in + 1);
    job->reusable = NEW(s->pool, bool, node->n_in + 1);
    job->stores[job->n_stores++] = store_of[node->id];
    for (int k = 0; is_step(node) && k < node->n_in; k++) {
        const Job *source = s->job_of[node->in[k]->id];
        if (!source) continue;
        Store *store = store_of[source->node->id];
        bool reusable = node->offer && node->offer->overwrites >> k & 1 && store->bytes == job->stores[0]->bytes;
        int at = 0;
        while (at < job->n_stores && job->stores[at] != store) at++;
        job->reusable[at] = reusable && (at == job->n_stores || job->reusable[at]);
        if (at == job->n_stores) job->stores[job->n_stores++] = store;
    }
}

static Schedule find_jobs(Pool *pool, const Graph *g) {
    Schedule s = {pool, g, NEW(pool, Job *, g->n_nodes), NEW(pool, Job *, g->n_nodes)};
    EACH_NODE (node, g) {
        if (node->constant || node->prim == PRIM_INPUT) continue;
        if (is_view(node))
            s.job_of[node->id] = s.job_of[node->in[0]->id];
        else
            s.job_of[node->id] = s.order[s.n_jobs++] = pool_copy(pool, &(Job){node}, 1, sizeof(Job));
    }
    Store **store_of = find_stores(&s);
    for (int i = 0; i < s.n_jobs; i++) {
        Job *job = s.order[i];
        list_stores(&s, job, store_of);
        int64_t alone = 0;
        bool in_place = false;
        for (int k = 0; k < job->n_stores; k++) {
            alone = checked_add(pool, alone, job->stores[k]->bytes);
            in_place |= job->reusable[k];
        }
        s.floor = max64(s.floor, alone - (in_place ? job->stores[0]->bytes : 0));
    }
    s.before = NEW(pool, int64_t, s.n_jobs + 1);
    s.during = NEW(pool, int64_t, s.n_jobs);
    return s;
}

/* Runs a job of the stretch after those in `done`: updates the live bytes, and returns the most while it runs. */
static int64_t run_job(const Job *job, Span stretch, uint64_t done, int64_t *live) {
    uint64_t after = done | UINT64_C(1) << (job->at - stretch.lo);
    const Store *own = job->stores[0];
    int64_t born = own->first >= stretch.lo && !(own->jobs & done) ? own->bytes : 0, freed = 0;
    bool in_place = false;
    for (int k = 0; k < job->n_stores; k++) {
        const Store *store = job->stores[k];
        if (store->last >= stretch.hi || store->jobs & ~after) continue;
        freed += store->bytes;
        in_place |= job->reusable[k];
    }
    int64_t most = *live + (in_place ? 0 : born);
    *live += born - freed;
    return most;
}

/* Brings lifetimes and live bytes up to date with the order, and returns the peak. */
static int64_t measure(Schedule *s) {
    for (int i = 0; i < s->n_jobs; i++)
        for (int k = 0; k < s->order[i]->n_stores; k++) s->order[i]->stores[k]->last = s->order[i]->at = i;
    for (int i = s->n_jobs - 1; i >= 0; i--) s->order[i]->stores[0]->first = i;
    int64_t live = 0, peak = 0;
    for (int i = 0; i < s->n_jobs; i++) {
        checked_add(s->pool, live, s->order[i]->stores[0]->bytes);
        s->during[i] = run_job(s->order[i], (Span){i, i + 1}, 0, &live);
        s->before[i + 1] = live;
        peak = max64(peak, s->during[i]);
    }
    return peak;
}

/* ---- A second start, for branches too long for a stretch: finish one at a time, the hungriest first ---- */

typedef struct {
    int64_t excess; /* what a job's ancestors would need beyond its result, if they were a tree */
    Job **sources;  /* by falling excess */
    int n_sources, visited;
    bool seen;
} Branch;

static Branch branch_of(const Schedule *s, const Node *node, const Branch *branches) {
    Job **sources = NEW(s->pool, Job *, node->n_in);
    int64_t *excesses = NEW(s->pool, int64_t, node->n_in), held = 0, need = 0;
    int count = 0;
    for (int k = 0; k < node->n_in; k++) {
        sources[count] = s->job_of[node->in[k]->id];
        if (!sources[count]) continue;
        excesses[count] = branches[sources[count]->at].excess;
        count++;
    }
    const int *order = falling_order(s->pool, excesses, count);
    Branch branch = {.sources = NEW(s->pool, Job *, count), count};
    for (int k = 0; k < count; k++) {
        branch.sources[k] = sources[order[k]];
        held = checked_add(s->pool, held, node_bytes(branch.sources[k]->node));
        need = max64(need, checked_add(s->pool, held, excesses[order[k]]));
    }
    branch.excess = max64(need - node_bytes(node), held);
    return branch;
}

static Job **depth_first(const Schedule *s) {
    Branch *branches = NEW(s->pool, Branch, s->n_jobs);
    for (int i = 0; i < s->n_jobs; i++) branches[i] = branch_of(s, s->order[i]->node, branches);
    Job **order = NEW(s->pool, Job *, s->n_jobs), **stack = NEW(s->pool, Job *, s->n_jobs);
    for (int output = 0, count = 0, depth = 0; output < s->g->n_outputs || depth;) {
        Branch *top = depth ? &branches[stack[depth - 1]->at] : NULL;
        if (top && top->visited == top->n_sources) {
            order[count++] = stack[--depth];
            continue;
        }
        Job *job = top ? top->sources[top->visited++] : s->job_of[s->g->outputs[output++].value->id];
        if (!job || branches[job->at].seen) continue;
        branches[job->at].seen = true;
        stack[depth++] = job;
    }
    return order;
}

/* ---- The search of a stretch ---- */

typedef struct State {
    uint64_t done;
    int64_t live, peak;
    int jumps, job; /* how often it left the given order, and its last job */
    const struct State *from;
} State;

static int compare(int64_t a, int64_t b) { return (a > b) - (a < b); }

static int by_promise(const void *left, const void *right) {
    const State *a = left, *b = right;
    if (a->peak != b->peak) return compare(a->peak, b->peak);
    if (a->live != b->live) return compare(a->live, b->live);
    if (a->done != b->done) return a->done < b->done ? -1 : 1;
    if (a->jumps != b->jumps) return a->jumps - b->jumps;
    return a->job != b->job ? b->job - a->job : (int)(a->from - b->from);
}

/* Keeps the best way to reach each of the `width` most promising sets. */
static int narrow(State *beam, int width, State *states, int count) {
    qsort(states, count, sizeof *states, by_promise);
    int kept = 0;
    for (int i = 0; i < count && kept < width; i++) {
        int seen = kept - 1;
        while (seen >= 0 && beam[seen].done != states[i].done) seen--;
        if (seen < 0) beam[kept++] = states[i];
    }
    return kept;
}

/* Returns the last state of an order whose peak is below `to_beat`, or NULL. */
static const State *search(Pool *pool, const Schedule *s, Span stretch, int width, int64_t to_beat) {
    Job **jobs = s->order + stretch.lo;
    int count = (int)length(stretch);
    uint64_t needs[STRETCH] = {0};
    for (int j = 0; j < count; j++)
        for (int k = 0; k < jobs[j]->node->n_in; k++) {
            const Job *source = s->job_of[jobs[j]->node->in[k]->id];
            if (source && source->at >= stretch.lo) needs[j] |= UINT64_C(1) << (source->at - stretch.lo);
        }
    State *beam = pool_copy(pool, &(State){0, s->before[stretch.lo], s->floor, .job = -1}, 1, sizeof(State));
    State *next = NULL;
    for (int level = 0, n_beam = 1, room = 0; level < count; level++) {
        if (room < n_beam) next = NEW(pool, State, (int64_t)(room = 2 * n_beam) * count);
        int n_next = 0;
        for (const State *from = beam; from < beam + n_beam; from++)
            for (int j = 0; j < count; j++) {
                if (from->done >> j & 1 || needs[j] & ~from->done) continue;
                State to = {from->done | UINT64_C(1) << j, from->live, 0, from->jumps + (j != from->job + 1), j, from};
                to.peak = max64(from->peak, run_job(jobs[j], stretch, from->done, &to.live));
                if (to.peak < to_beat) next[n_next++] = to;
            }
        if (!n_next) return NULL;
        beam = NEW(pool, State, min64(n_next, width));
        n_beam = narrow(beam, width, next, n_next);
    }
    return beam;
}

static void toggle_stores(const Schedule *s, Span stretch) {
    for (int64_t j = 0; j < length(stretch); j++) {
        const Job *job = s->order[stretch.lo + j];
        for (int k = 0; k < job->n_stores; k++) job->stores[k]->jobs ^= UINT64_C(1) << j;
    }
}

/* Leaves `at`, `first` and `last` stale, but on the right side of every other stretch. */
static void improve_stretch(Schedule *s, Span stretch) {
    int64_t peak = 0;
    for (int64_t i = stretch.lo; i < stretch.hi; i++) peak = max64(peak, s->during[i]);
    if (peak <= s->floor) return;
    Pool *pool = pool_child(s->pool);
    toggle_stores(s, stretch);
    const State *state = search(pool, s, stretch, (int)clamp64(BEAM_BUDGET / s->n_jobs, 1, WIDEST_BEAM), peak);
    toggle_stores(s, stretch);
    Job **given = pool_copy(pool, s->order + stretch.lo, length(stretch), sizeof(Job *));
    for (int64_t i = stretch.hi; state && state->from; state = state->from) s->order[--i] = given[state->job];
    pool_free(pool);
}

/* Stretches end where little is live, which is where branches have joined. Returns the new peak. */
static int64_t improve_stretches(Schedule *s) {
    for (int lo = 0, hi; lo < s->n_jobs; lo = hi) {
        hi = (int)min64(lo + STRETCH, s->n_jobs);
        if (hi < s->n_jobs)
            for (int i = hi - 1; i >= lo + STRETCH / 4; i--)
                if (s->before[i] < s->before[hi]) hi = i;
        improve_stretch(s, (Span){lo, hi});
    }
    return measure(s);
}

/* Constants and inputs go first, and each view right after the job that it shows. */
static void adopt_order(const Schedule *s, Graph *g) {
    int64_t *keys = NEW(s->pool, int64_t, g->n_nodes);
    for (int id = 0; id < g->n_nodes; id++) keys[id] = s->job_of[id] ? -1 - s->job_of[id]->at : 0;
    const int *ids = falling_order(s->pool, keys, g->n_nodes);
    const Value *given = pool_copy(s->pool, g->nodes, g->n_nodes, sizeof(Value));
    for (int i = 0; i < g->n_nodes; i++) g->nodes[i] = given[ids[i]];
    sweep(g);
}

static bool try_depth_first(Schedule *s, int64_t to_beat) {
    Job **given = s->order;
    s->order = depth_first(s);
    if (measure(s) < to_beat) return true;
    s->order = given;
    measure(s);
    return false;
}

/* ---- Slight jobs, like a batch norm's statistics, would break the chains that they fall into ---- */

static int64_t largest_tensor(const Node *node) {
    int64_t bytes = node_bytes(node);
    for (int k = 0; k < node->n_in; k++)
        if (!node->in[k]->constant) bytes = max64(bytes, node_bytes(node->in[k]));
    return bytes;
}

/* Jobs form runs, which have odd ranks. A slight one goes before the current run, or after it if it needs a result of
 * it. The run ends when it has displaced enough, or when what was put off is wanted. True if the order changed. */
static bool clear_runs(Schedule *s) {
    enum { SLIGHT = 4, WORTH_A_CHAIN = 1 << 20 };
    int64_t *keys = NEW(s->pool, int64_t, s->n_jobs), run = 1, largest = 0, displaced = 0; /* keys are -rank */
    for (int i = 0; i < s->n_jobs; i++) {
        const Node *node = s->order[i]->node;
        s->order[i]->at = i;
        int64_t needed = 0, bytes = largest_tensor(node);
        for (int k = 0; k < node->n_in; k++)
            if (s->job_of[node->in[k]->id]) needed = max64(needed, -keys[s->job_of[node->in[k]->id]->at]);
        if (bytes < largest / SLIGHT &&
            (node->prim == PRIM_MAP || node->prim == PRIM_REDUCE || node->prim == PRIM_PACK)) {
            keys[i] = needed < run ? 1 - run : -1 - run;
            displaced += node_bytes(node);
            continue;
        }
        if (needed > run || displaced > largest / SLIGHT) {
            run += 2;
            displaced = 0;
        }
        largest = bytes < WORTH_A_CHAIN ? 0 : bytes;
        keys[i] = -run;
    }
    const int *places = falling_order(s->pool, keys, s->n_jobs);
    Job **given = pool_copy(s->pool, s->order, s->n_jobs, sizeof(Job *));
    for (int i = 0; i < s->n_jobs; i++) (s->order[i] = given[places[i]])->at = i;
    return memcmp(given, s->order, s->n_jobs * sizeof(Job *));
}

void schedule(Graph *g) {
    Schedule s = find_jobs(pool_child(g->pool), g);
    Job **original = pool_copy(s.pool, s.order, s.n_jobs, sizeof(Job *));
    int64_t given = measure(&s), peak = given;
    if (peak > s.floor) peak = improve_stretches(&s);
    if (peak > s.floor && try_depth_first(&s, peak)) peak = improve_stretches(&s);
    if (peak >= given) s.order = original;
    if (clear_runs(&s) || peak < given) adopt_order(&s, g);
    pool_free(s.pool);
}
