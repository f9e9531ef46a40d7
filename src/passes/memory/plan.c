/* Runs the memory passes, and searches for the plan that suits the limits. */
#include <math.h>

#include "passes/memory/planner.h"
#include "passes/memory/schedule.h"

static void make_block(Draft *d, Block *block, const Sequence *sequence, const Chains *cover) {
    Course *courses = NEW(d->pool, Course, cover->count);
    for (int i = 0; i < cover->count; i++) courses[i] = plan_course(d->pool, d->planner, sequence, &cover->chains[i]);
    int first_buffer = d->plan->n_buffers;
    assign_buffers(d, courses, cover->count);
    if (sequence == &d->planner->main) report_pairs(d, courses, cover->count);
    *block = (Block){NEW(d->pool, Stage, cover->count), cover->count, .threads = 1};
    for (int i = 0; i < cover->count; i++) {
        block->stages[i] = make_stage(d, &courses[i], i);
        for (int at = 0; at < block->stages[i].n_phases; at++)
            block->threads = (int)max64(block->threads, block->stages[i].phases[at].n_lanes);
    }
    block->arena_bytes = place_arena(d, first_buffer, block);
}

/* Large constants are made a few megabytes at a time, so that their source can leave memory meanwhile. */
static Chains constant_stages(Pool *pool, const Planner *p) {
    enum { PORTION = 4 << 20 };
    Chains stages = {NEW(pool, Chain, p->constants.count), p->constants.count};
    for (int i = 0; i < stages.count; i++) {
        const Node *step = p->constants.steps[i];
        stages.chains[i] = (Chain){i, i + 1, {UNBANDED}};
        if (step->prim != PRIM_PACK || node_bytes(step) <= 2 * PORTION) continue;
        int64_t panels = ceil_div(PORTION, bytes_of(step->dtype, last_extent(step)));
        stages.chains[i].banding = (Banding){0, round_up(panels, p->options.machine.threads)};
    }
    return stages;
}

/* In the order in which a run reads them, so that fetching past the end of one brings in the next. */
static void place_persistent(Draft *d) {
    bool *placed = NEW(d->pool, bool, d->plan->n_buffers);
    const Sequence *main = &d->planner->main;
    for (int at = 0; at < main->count; at++) {
        for (int i = 0; i < main->steps[at]->n_in; i++) {
            int id = d->plan->places[main->steps[at]->in[i]->id].buffer;
            Buffer *buffer = &d->plan->buffers[id];
            if (buffer->class != BUFFER_PERSISTENT || placed[id]) continue;
            placed[id] = true;
            buffer->offset = d->plan->persistent_bytes;
            d->plan->persistent_bytes = checked_add(d->pool, buffer->offset, round_up(buffer->size, SNUG_ALIGNMENT));
        }
    }
}

/* A plan with the pool that owns it, so that those that lose can be freed. */
typedef struct {
    Pool *pool;
    Plan *plan;
    int64_t estimate;
    Chains cover;
} Attempt;

static Attempt attempt(Pool *parent, const Planner *p, const Chains *all, int64_t bytes) {
    Pool *pool = pool_child(parent);
    Draft d = {pool, p, NEW(pool, Plan, 1), NEW(pool, int, p->graph->n_nodes)};
    Chains cover = fastest_cover(pool, all, bytes), constants = constant_stages(pool, p);
    Plan *plan = d.plan;
    plan->graph = p->graph;
    assign_fixed_buffers(&d);
    make_block(&d, &plan->main, &p->main, &cover);
    make_block(&d, &plan->constants, &p->constants, &constants);
    plan->threads = (int)max64(plan->main.threads, plan->constants.threads);
    plan->places = NEW(pool, Place, p->graph->n_nodes);
    EACH_NODE (node, p->graph)
        plan->places[node->id] = (Place){d.buffer_of[storage_of(p, node)->root->id], alias_of(p, node)->offset};
    place_persistent(&d);
    return (Attempt){pool, plan, peak_bytes(&cover), cover};
}

static Attempt smaller(Attempt a, Attempt b) {
    bool first = a.plan->main.arena_bytes <= b.plan->main.arena_bytes;
    pool_free(first ? b.pool : a.pool);
    return first ? a : b;
}

/* Estimates err both ways, so the smallest plan is looked for a little above the least estimate too. */
static Attempt smallest(Pool *pool, const Planner *p, const Chains *all, int64_t least) {
    Attempt best = attempt(pool, p, all, least + least / 4);
    for (int sixteenths = 3; sixteenths >= 0; sixteenths--) {
        int64_t bytes = least + least * sixteenths / 16;
        if (bytes < best.estimate) best = smaller(best, attempt(pool, p, all, bytes));
    }
    return best;
}

int64_t arena_allowance(const PlanOptions *options, const Plan *plan) {
    int64_t allowed = options->arena_limit > 0 ? options->arena_limit : INT64_MAX;
    return options->memory_limit > 0 ? min64(allowed, options->memory_limit - plan->persistent_bytes) : allowed;
}

static Attempt squeeze(Pool *pool, const Planner *p, const Chains *all, Attempt tried, int64_t least) {
    enum { MAX_ATTEMPTS = 16 };
    int64_t allowed = arena_allowance(&p->options, tried.plan);
    for (int i = 0; i < MAX_ATTEMPTS && tried.estimate > least && allowed > 0; i++) {
        double shrink = (double)allowed / (double)tried.plan->main.arena_bytes;
        int64_t bytes = max64((int64_t)((double)tried.estimate * fmin(fmax(shrink, i ? 0.9 : 0), 0.99)), least);
        pool_free(tried.pool);
        tried = attempt(pool, p, all, bytes);
        if (tried.plan->main.arena_bytes <= allowed) return tried;
    }
    pool_free(tried.pool);
    return smallest(pool, p, all, least);
}

/* The steps that need more than `bytes`, both in the stage that they have and on their own. */
static bool *find_crowded(Pool *pool, const Planner *p, const Chains *all, const Chains *cover, double bytes) {
    bool *crowded = NEW(pool, bool, p->graph->n_nodes);
    for (const Chain *chain = cover->chains; chain < cover->chains + cover->count; chain++)
        for (int at = chain->first; at < chain->end; at++)
            crowded[p->main.steps[at]->id] = (double)chain->bytes >= bytes;
    for (const Chain *chain = all->chains; chain < all->chains + all->count; chain++)
        if (chain->banding.axis == UNBANDED && (double)chain->bytes < 0.95 * bytes)
            crowded[p->main.steps[chain->first]->id] = false;
    return crowded;
}

static Plan *search(Pool *pool, const Planner *p, const Chains *all, Pool *scratch) {
    const double slack = 1.02;
    if (p->options.arena_limit == SNUG_SMALLEST)
        return smallest(pool, p, all, least_bytes(scratch, all, INFINITY)).plan;
    Chains fastest = fastest_cover(scratch, all, INT64_MAX);
    Attempt unlimited = attempt(pool, p, all, least_bytes(scratch, all, slack * total_seconds(&fastest)));
    int64_t allowed = arena_allowance(&p->options, unlimited.plan);
    if (unlimited.plan->main.arena_bytes <= allowed) return unlimited.plan;
    double share = (double)allowed / (double)max64(unlimited.plan->main.arena_bytes, 1);
    bool *crowded = find_crowded(pool, p, all, &unlimited.cover, share * (double)unlimited.estimate);
    Plan *plan = squeeze(pool, p, all, unlimited, least_bytes(scratch, all, INFINITY)).plan;
    plan->crowded = crowded;
    return plan;
}

/* Waking threads takes longer than a tiny graph does. */
static bool is_tiny(const Planner *p) {
    double seconds = 0, enough = 3 * p->options.machine.fork_seconds;
    for (int at = 0; at < p->main.count && seconds < enough; at++) {
        const Node *step = p->main.steps[at];
        Box all = whole_box(&step->shape);
        seconds += step->offer->cost(step, &all).seconds;
    }
    return seconds < enough;
}

Plan *plan_memory(Graph *g, const PlanOptions *options) {
    schedule(g);
    if (!options->no_chains) divide_products(g);
    Planner planner = {g, *options};
    find_aliases(&planner, g);
    if (is_tiny(&planner)) planner.options.machine.threads = 1;
    note_column_splits(&planner);
    Pool *scratch = pool_child(g->pool);
    Chains all = find_chains(scratch, &planner);
    Plan *plan = search(g->pool, &planner, &all, scratch);
    pool_free(scratch);
    return plan;
}
