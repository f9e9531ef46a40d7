/* The calls that describe a plan or a graph. */
#include "formats/dump/dump.h"

#include <math.h>
#include <stdlib.h>

#include "api/program.h"
#include "base/guest.h"
#include "base/text.h"
#include "passes/passes.h"

static const struct {
    const char *name;
    void (*plan)(Pool *pool, FILE *out, const Report *report);
    void (*graph)(Pool *pool, FILE *out, const Graph *g);
    bool shows_totals, shows_tradeoffs;
} formats[] = {
    {"text", dump_text, dump_graph_text, .shows_totals = true},
    {"json", dump_json, dump_graph_json, .shows_totals = true},
    {"csv", dump_csv},
    {"dot", dump_dot, dump_graph_dot},
    {"html", dump_html, .shows_totals = true, .shows_tradeoffs = true},
};

static int find_format(Pool *pool, const char *name) {
    for (int i = 0; i < COUNT(formats); i++)
        if (!name || !strcmp(name, formats[i].name)) return i;
    fail(pool, SNUG_INVALID, "there is no format '%s'; the formats are text, json, csv, dot and html", name);
}

void snug_text_free(char *text) { free(text); }

static Tradeoff plan_within(Pool *parent, const Model *model, snug_options options, int64_t limit) {
    Pool *pool = pool_child(parent);
    options.arena_limit = limit;
    options.memory_limit = 0;
    const Plan *plan = make_plan(pool, model_source(model), &options, NULL);
    Tradeoff point = {plan->main.arena_bytes, block_seconds(&plan->main)};
    pool_free(pool);
    return point;
}

/* Goes down from the default plan to the smallest in equal ratios, keeping the plans that no smaller one outruns. */
static void find_tradeoffs(Pool *pool, Report *report, const Model *model, const snug_options *options) {
    enum { MOST_POINTS = 12, NODE_BUDGET = 40000 };
    int count = (int)clamp64(NODE_BUDGET / (report->plan->graph->n_nodes + 1), 2, MOST_POINTS), kept = 1;
    Tradeoff *points = NEW(pool, Tradeoff, count), roomiest = plan_within(pool, model, *options, 0);
    points[0] = plan_within(pool, model, *options, SNUG_SMALLEST);
    double least = (double)max64(points[0].arena_bytes, 1), ratio = (double)roomiest.arena_bytes / least;
    for (int i = 1; i < count && ratio > 1; i++) {
        int64_t limit = (int64_t)ceil(least * pow(ratio, i / (count - 1.0)));
        Tradeoff point = i == count - 1 ? roomiest : plan_within(pool, model, *options, limit);
        if (point.arena_bytes > points[kept - 1].arena_bytes && point.seconds < points[kept - 1].seconds)
            points[kept++] = point;
    }
    report->tradeoffs = points;
    report->n_tradeoffs = kept;
}

static const double *measure(Pool *pool, const snug_program *program, const snug_dump_options *options) {
    int count = program->plan->graph->n_nodes;
    StepProfile *profiles = NEW(pool, StepProfile, count);
    snug_error error;
    check(pool, profile_program(program, options->inputs, options->outputs, profiles, &error), &error);
    double *seconds = NEW(pool, double, count);
    for (int id = 0; id < count; id++) seconds[id] = profiles[id].seconds;
    return seconds;
}

/* Pieces of tensors are not what other planners would place, so the graph is planned again without them. */
static void add_baselines(Pool *parent, Report *report, const Model *model, snug_options options) {
    Pool *pool = pool_child(parent);
    const Plan *plan = report->plan;
    options.no_chains = true;
    options.arena_limit = options.memory_limit = 0;
    if (model && plan->graph->is_divided) plan = make_plan(pool, model_source(model), &options, NULL);
    report->refcount_bytes = whole_tensor_arena(pool, plan, SNUG_PLANNER_REFCOUNT);
    report->no_reuse_bytes = whole_tensor_arena(pool, plan, SNUG_PLANNER_NONE);
    pool_free(pool);
}

static void write_plan(Pool *pool, FILE *out, const snug_program *program, const snug_dump_options *options) {
    int format = find_format(pool, options->format);
    const Plan *plan = program->plan;
    if (options->why) {
        if (formats[format].plan != dump_text) fail(pool, SNUG_INVALID, "a tensor is explained only as text");
        explain_tensor(pool, out, plan, options->graph, options->why);
        return;
    }
    Report report = {plan, options->title ? options->title : ""};
    if (formats[format].shows_totals) add_baselines(pool, &report, options->graph, program->options);
    if (options->outputs) report.measured = measure(pool, program, options);
    if (options->graph && formats[format].shows_tradeoffs)
        find_tradeoffs(pool, &report, options->graph, &program->options);
    formats[format].plan(pool, out, &report);
}

snug_status snug_dump(const snug_program *program, const snug_dump_options *options, char **text, snug_error *error) {
    AS_GUEST;
    if (text) *text = NULL;
    if (!program || !text) return report(error, SNUG_INVALID, "snug_dump needs a program and a place for the text");
    Pool *pool = pool_create(error);
    if (!pool) return SNUG_NO_MEMORY;
    if (setjmp(*on_failure(pool, error))) return pool_abandon(pool);
    Text *written = begin_text(pool);
    write_plan(pool, written->stream, program, options ? options : &(snug_dump_options){0});
    *text = finish_text(pool, written);
    pool_free(pool);
    return SNUG_OK;
}

snug_status snug_dump_graph(const snug_graph *graph, const snug_options *options, const char *after_pass,
                            const char *format, char **text, snug_error *error) {
    AS_GUEST;
    if (text) *text = NULL;
    if (!graph || !after_pass || !text)
        return report(error, SNUG_INVALID, "snug_dump_graph needs a graph, a pass and a place for the text");
    Pool *pool = pool_create(error);
    if (!pool) return SNUG_NO_MEMORY;
    if (setjmp(*on_failure(pool, error))) return pool_abandon(pool);
    int chosen = find_format(pool, format);
    if (!formats[chosen].graph) fail(pool, SNUG_INVALID, "a graph has no memory yet, so it has no %s form", format);
    snug_options merged = options_for(graph, options);
    Text *written = begin_text(pool);
    formats[chosen].graph(pool, written->stream, lower_until(pool, model_source(graph), &merged, after_pass));
    *text = finish_text(pool, written);
    pool_free(pool);
    return SNUG_OK;
}
