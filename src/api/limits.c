/* The search for a plan that meets the memory limits. Each attempt lowers the graph anew, with thriftier solvers. */
#include <stdlib.h>

#include "api/pipeline.h"
#include "base/units.h"
#include "passes/passes.h"

typedef struct {
    Pool *pool;
    Plan *plan;
    int64_t excess; /* over the limits, in bytes */
    double seconds;
} Attempt;

static int64_t excess_of(const Plan *plan, const PlanOptions *limits) {
    return max64(plan->main.arena_bytes - arena_allowance(limits, plan), 0);
}

static Attempt make_attempt(Pool *parent, Source source, const Preferences *preferences, const PlanOptions *options) {
    Pool *pool = pool_child(parent);
    Plan *plan = plan_memory(lower(pool, source, preferences, NULL), options);
    return (Attempt){pool, plan, excess_of(plan, options), block_seconds(&plan->main)};
}

static _Noreturn void fail_over_limit(Pool *pool, const snug_options *options, const Plan *least) {
    int64_t arena = least->main.arena_bytes;
    bool of_arena = options->arena_limit > 0 && arena > options->arena_limit;
    int64_t needed = of_arena ? arena : arena + least->persistent_bytes;
    fail(pool, SNUG_OVER_LIMIT, "no plan fits the %s limit of %s; the least that would is %lld bytes (%s)",
         of_arena ? "arena" : "memory", size_text(pool, of_arena ? options->arena_limit : options->memory_limit),
         (long long)needed, size_text(pool, needed));
}

static Attempt keep_better(Attempt a, Attempt b) {
    bool replaces = a.excess == b.excess ? b.seconds < a.seconds : b.excess < a.excess;
    pool_free(replaces ? a.pool : b.pool);
    return replaces ? b : a;
}

/* Makes memory dearer for the steps that crowd a plan. False if it cannot get any dearer. */
static bool raise_thrift(const Plan *plan, const PlanOptions *options, uint8_t *scratch_thrift,
                         Preferences *preferences) {
    if (!plan->crowded) return false;
    bool raised = options->memory_limit && preferences->weight_thrift < THRIFTIEST;
    preferences->weight_thrift += raised;
    EACH_NODE (node, plan->graph) {
        if (!plan->crowded[node->id] || node->offer->choice >= preferences->n_thrifts ||
            scratch_thrift[node->offer->choice] == THRIFTIEST)
            continue;
        scratch_thrift[node->offer->choice]++;
        raised = true;
    }
    return raised;
}

/* Chains are not the only way to meet a limit: a solver with less scratch may cost less time, or go lower. */
static Attempt meet_limits(Pool *pool, Source source, Preferences preferences, const PlanOptions *options) {
    enum { MAX_ROUNDS = 2 * THRIFTIEST };
    Attempt best = make_attempt(pool, source, &preferences, options);
    if (preferences.repeated.count == best.plan->graph->choices.count && !best.excess) return best;
    preferences.repeated = (Choices){0};
    preferences.n_thrifts = best.plan->graph->choices.count;
    uint8_t *thrift = NEW(pool, uint8_t, preferences.n_thrifts);
    preferences.thrifts = thrift;
    bool goes_on = raise_thrift(best.plan, options, thrift, &preferences);
    for (int round = 0; goes_on && round < MAX_ROUNDS; round++) {
        Attempt next = make_attempt(pool, source, &preferences, options);
        goes_on = raise_thrift(next.plan, options, thrift, &preferences);
        best = keep_better(best, next);
    }
    return best;
}

static Attempt make_smallest(Pool *pool, Source source, Preferences preferences, PlanOptions options) {
    preferences.scratch_thrift = THRIFTIEST;
    preferences.weight_thrift = options.memory_limit ? THRIFTIEST : 0;
    options.arena_limit = SNUG_SMALLEST;
    return make_attempt(pool, source, &preferences, &options);
}

/* The thriftiest plan sets the size. The search for a faster one of that size may also find a smaller one. */
static Attempt find_smallest(Pool *pool, Source source, const Preferences *preferences, Choices repeated,
                             PlanOptions limits) {
    Attempt least = make_smallest(pool, source, *preferences, limits);
    Preferences repeating = *preferences;
    repeating.repeated = repeated;
    limits.arena_limit = max64(least.plan->main.arena_bytes, 1);
    return keep_better(meet_limits(pool, source, repeating, &limits), least);
}

static Attempt find_plan(Pool *pool, Source source, const Preferences *preferences, PlanOptions limits) {
    if (limits.arena_limit == SNUG_SMALLEST) return find_smallest(pool, source, preferences, source.choices, limits);
    Preferences repeating = *preferences;
    repeating.repeated = source.choices;
    Attempt best = meet_limits(pool, source, repeating, &limits);
    if (!best.excess) return best;
    /* These do not depend on the limit's size, so what `min` reaches, or a failure states, succeeds as a limit. */
    pool_free(best.pool);
    best = limits.memory_limit ? make_smallest(pool, source, *preferences, limits)
                               : find_smallest(pool, source, preferences, (Choices){0}, limits);
    best.excess = excess_of(best.plan, &limits);
    return best;
}

/* Tries the same search with recomputation, if the limit cost anything and the graph has something to recompute. */
static Attempt try_recomputing(Pool *pool, Source source, const Preferences *preferences, PlanOptions limits,
                               Attempt best) {
    bool wants_least = limits.arena_limit == SNUG_SMALLEST;
    if (!wants_least && !best.excess && !best.plan->crowded) return best;
    Preferences recomputing = *preferences;
    recomputing.recomputes = true;
    Pool *probe = pool_child(pool);
    bool differs = lower(probe, source, &recomputing, "recompute")->recomputes;
    pool_free(probe);
    if (!differs) return best;
    Attempt other = find_plan(pool, source, &recomputing, limits);
    if (wants_least) {
        int64_t saved = best.plan->main.arena_bytes - other.plan->main.arena_bytes;
        (saved > 0 ? &best : &other)->excess += llabs(saved);
    }
    return keep_better(best, other);
}

/* To the planner a GPU is one thread without chains, whose offers already count the time of moving their data. */
static const Machine gpu_machine = {1, .shared_bandwidth = INFINITY, INFINITY, INFINITY};

const Plan *make_plan(Pool *pool, Source source, const snug_options *options, const Gpu **gpu) {
    Pool *reading = pool_child(pool);
    const TuningDb *db = source.is_being_tuned ? &(TuningDb){0} : open_tuning_db(reading);
    Preferences preferences = preferences_of(pool, options, source.is_being_tuned || has_timings(db) ? db : NULL);
    PlanOptions limits = {options->planner, options->arena_limit, options->memory_limit,
                          options->no_chains || preferences.gpu, preferences.cpu->machine};
    if (preferences.gpu) limits.machine = gpu_machine;
    Attempt best = try_recomputing(pool, source, &preferences, limits, find_plan(pool, source, &preferences, limits));
    if (best.excess) fail_over_limit(pool, options, best.plan);
    settle_arena(pool, best.plan);
    verify_plan(pool, best.plan);
    if (db->warning) best.plan->warning = pool_text(pool, db->warning);
    if (gpu) *gpu = preferences.gpu;
    pool_free(reading);
    return best.plan;
}
