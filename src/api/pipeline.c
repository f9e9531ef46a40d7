#include "api/pipeline.h"

#include "backend/tuning_keys.h"
#include "base/units.h"
#include "passes/passes.h"

static Graph *expand_model(Pool *pool, const void *model) { return expand(pool, model); }
Source model_source(const Model *model) { return (Source){expand_model, model}; }

static const struct {
    const char *name;
    void (*run)(Graph *g);
    void (*choose)(Graph *g, const Preferences *preferences);
} passes[] = {
    {"expand", sweep},
    {"fold", fold_constants},
    {"layout", propagate_layouts},
    {"simplify", simplify},
    {"fuse", fuse},
    {"copies", insert_copies},
    {"solvers", .choose = choose_solvers},
    {"constants", own_constants},
    {"operands", .choose = choose_solvers}, /* for the copies that the last two added */
};

const char *pass_name(int index) { return index < COUNT(passes) ? passes[index].name : NULL; }

static Graph *lower(Pool *pool, Source source, const Preferences *preferences, int count) {
    Graph *g = source.make(pool, source.context);
    for (int i = 0; i < count; i++) passes[i].run ? passes[i].run(g) : passes[i].choose(g, preferences);
    return g;
}

Preferences preferences_of(Pool *pool, const snug_options *options, const TuningDb *tuning) {
    if (options->arena_limit < SNUG_SMALLEST || options->memory_limit < 0)
        fail(pool, SNUG_INVALID, "a memory limit is negative");
    if ((unsigned)options->planner > SNUG_PLANNER_NONE)
        fail(pool, SNUG_INVALID, "there is no planner %d", (int)options->planner);
    const Cpu *cpu = detect_cpu(pool, options->isa, options->threads);
    return (Preferences){cpu, options->solver, options->exact, .tuning = tuning,
                         .tuning_machine = tuning ? machine_key(pool, cpu) : NULL};
}

Graph *lower_until(Pool *pool, Source source, const snug_options *options, const char *last_pass) {
    Preferences preferences = preferences_of(pool, options, open_tuning_db(pool));
    const char *known = passes[0].name;
    for (int i = 0; i < COUNT(passes); i++) {
        if (!strcmp(passes[i].name, last_pass)) return lower(pool, source, &preferences, i + 1);
        if (i) known = pool_printf(pool, "%s, %s", known, passes[i].name);
    }
    fail(pool, SNUG_INVALID, "there is no pass '%s'; the passes are %s", last_pass, known);
}

typedef struct {
    Pool *pool;
    Plan *plan;
    int64_t excess; /* over the limits, in bytes */
    double seconds;
} Attempt;

static Attempt make_attempt(Pool *parent, Source source, const Preferences *preferences, const PlanOptions *options) {
    Attempt c = {pool_child(parent)};
    c.plan = plan_memory(lower(c.pool, source, preferences, COUNT(passes)), options);
    c.excess = max64(c.plan->main.arena_bytes - arena_allowance(options, c.plan), 0);
    for (int i = 0; i < c.plan->main.n_stages; i++) c.seconds += c.plan->main.stages[i].seconds;
    return c;
}

static bool is_better(const Attempt *a, const Attempt *b, const PlanOptions *options) {
    if (a->excess != b->excess) return a->excess < b->excess;
    int64_t saved = b->plan->main.arena_bytes - a->plan->main.arena_bytes;
    return options->arena_limit == SNUG_SMALLEST && saved ? saved > 0 : a->seconds < b->seconds;
}

static _Noreturn void fail_over_limit(Pool *pool, const snug_options *options, const Plan *least) {
    int64_t arena = least->main.arena_bytes;
    bool of_arena = options->arena_limit > 0 && arena > options->arena_limit;
    int64_t needed = of_arena ? arena : arena + least->persistent_bytes;
    fail(pool, SNUG_OVER_LIMIT, "no plan fits the %s limit of %s; the least that would is %lld bytes (%s)",
         of_arena ? "arena" : "memory", size_text(pool, of_arena ? options->arena_limit : options->memory_limit),
         (long long)needed, size_text(pool, needed));
}

/* Where chains alone cannot meet a limit, memory gets a rising price in the choice of solvers. */
const Plan *make_plan(Pool *pool, Source source, const snug_options *options) {
    static const double seconds_per_byte[] = {1e-10, 1e-9, 1e-8, 1};
    Pool *reading = pool_child(pool);
    const TuningDb *db = source.is_being_tuned ? &(TuningDb){0} : open_tuning_db(reading);
    Preferences preferences = preferences_of(pool, options, source.is_being_tuned || has_timings(db) ? db : NULL);
    PlanOptions limits = {options->planner, options->arena_limit, options->memory_limit, options->no_chains,
                          preferences.cpu->machine};
    preferences.repeated = source.choices;
    Attempt best = make_attempt(pool, source, &preferences, &limits);
    preferences.repeated = (Choices){0};
    bool wants_smaller = options->arena_limit == SNUG_SMALLEST && !source.choices.count;
    for (int i = 0; i < COUNT(seconds_per_byte) && (best.excess || wants_smaller); i++) {
        preferences.scratch_price = seconds_per_byte[i];
        preferences.weight_price = options->memory_limit ? seconds_per_byte[i] : 0;
        Attempt next = make_attempt(pool, source, &preferences, &limits);
        bool better = is_better(&next, &best, &limits);
        pool_free(better ? best.pool : next.pool);
        if (better) best = next;
    }
    if (best.excess) fail_over_limit(pool, options, best.plan);
    verify_plan(pool, best.plan);
    if (db->warning) best.plan->warning = pool_printf(pool, "%s", db->warning);
    pool_free(reading);
    return best.plan;
}
