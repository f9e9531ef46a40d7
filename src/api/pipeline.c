#include "api/pipeline.h"

#include "api/identity.h"
#include "backend/edge_guard.h"
#include "backend/tuning_keys.h"
#include "passes/passes.h"

static Graph *expand_model(Pool *pool, const void *model) { return expand(pool, model); }
Source model_source(const Model *model) { return (Source){expand_model, model}; }

static void recompute_if_wanted(Graph *g, const Preferences *preferences) {
    g->recomputes = preferences->recomputes && recompute_maps(g);
}

static const struct {
    const char *name;
    void (*run)(Graph *g);
    void (*choose)(Graph *g, const Preferences *preferences);
    enum { FOR_BOTH, FOR_CPU, FOR_GPU } only;
} passes[] = {
    {"expand", sweep},
    {"integers", multiply_integers},
    {"weights", keep_weights_narrow, .only = FOR_CPU},
    {"fold", fold_constants},
    {"norms", find_norms},
    {"layout", propagate_layouts},
    {"requantize", requantize},
    {"simplify", simplify},
    {"sums", split_long_sums},
    {"deviations", absorb_deviations, .only = FOR_CPU},
    {"filters", keep_filters_narrow, .only = FOR_CPU},
    {"narrow", read_narrow_floats, .only = FOR_GPU},
    {"fuse", fuse},
    {"attention", fuse_attention, .only = FOR_CPU},
    {"absorb", absorb_maps},
    {"trim", trim_constants},
    {"recompute", .choose = recompute_if_wanted},
    {"copies", insert_copies},
    {"edges", .choose = guard_edges, .only = FOR_CPU},
    {"solvers", .choose = choose_solvers},
    {"constants", own_constants},
    {"operands", .choose = choose_solvers}, /* for the copies that the last two added */
    {"merge", merge_constants},
};

Graph *lower(Pool *pool, Source source, const Preferences *preferences, const char *last_pass) {
    Graph *g = source.make(pool, source.context);
    g->is_exact = preferences->exact;
    g->is_for_gpu = preferences->gpu;
    g->multiplies_bf16 = preferences->cpu->kernels->multiplies_bf16();
    for (int i = 0; i < COUNT(passes); i++) {
        bool is_skipped = passes[i].only == (g->is_for_gpu ? FOR_CPU : FOR_GPU);
        if (!is_skipped) passes[i].run ? passes[i].run(g) : passes[i].choose(g, preferences);
        if (last_pass && !strcmp(passes[i].name, last_pass)) break;
    }
    return g;
}

const Cpu *cpu_for(Pool *pool, const snug_options *options) {
    return options->device == SNUG_CPU ? detect_cpu(pool, options->isa, options->threads) : detect_cpu(pool, NULL, 1);
}

Preferences preferences_of(Pool *pool, const snug_options *options, const TuningDb *tuning) {
    if (options->arena_limit < SNUG_SMALLEST || options->memory_limit < 0)
        fail(pool, SNUG_INVALID, "a memory limit is negative");
    if ((unsigned)options->planner > SNUG_PLANNER_NONE)
        fail(pool, SNUG_INVALID, "there is no planner %d", (int)options->planner);
    if ((unsigned)options->device > SNUG_CUDA) fail(pool, SNUG_INVALID, "there is no device %d", (int)options->device);
    const Gpu *gpu = detect_gpu(pool, options);
    const Cpu *cpu = cpu_for(pool, options);
    return (Preferences){
        cpu,        options->solver,  options->exact,
        .gpu = gpu, .tuning = tuning, .tuning_machine = gpu ? gpu->key : tuning ? machine_key(pool, cpu) : NULL};
}

Graph *lower_until(Pool *pool, Source source, const snug_options *options, const char *last_pass) {
    Preferences preferences = preferences_of(pool, options, open_tuning_db(pool));
    const char *known = passes[0].name;
    for (int i = 0; i < COUNT(passes); i++) {
        if (!strcmp(passes[i].name, last_pass)) return lower(pool, source, &preferences, last_pass);
        if (i) known = pool_printf(pool, "%s, %s", known, passes[i].name);
    }
    fail(pool, SNUG_INVALID, "there is no pass '%s'; the passes are %s", last_pass, known);
}
