/* snug tune: times the solvers on a graph's convolutions and stores the results. */
#include "operands.h"
#include "progress.h"

typedef struct {
    int problems;
    double untuned, best; /* seconds */
} Totals;

static void show_solver(void *context, const char *solver, size_t done, size_t total) {
    (void)context;
    show_progress(solver, (int64_t)done, (int64_t)total);
}

static void print_step(void *context, const snug_tuned_step *step) {
    Totals *totals = context;
    clear_progress();
    if (!totals->problems++) printf("%5s  %-20s %9s  %-20s %9s  %s\n", "count", "untuned", "ms", "tuned", "ms", "from");
    printf("%5d  %-20s %9.3f  %-20s %9.3f  %.40s\n", step->count, step->untuned_solver, step->untuned_seconds * 1e3,
           step->best_solver, step->best_seconds * 1e3, step->op);
    totals->untuned += step->count * step->untuned_seconds;
    totals->best += step->count * step->best_seconds;
}

static void run(const Args *args) {
    const snug_graph *graph = load_graph(args->pool, args);
    snug_options options = compile_options(args);
    options.plan_only = true;
    const void **inputs = input_values(args, args->pool, graph, compile_graph(args->pool, graph, &options));
    Totals totals = {0};
    snug_error error;
    check(args->pool,
          snug_tune(graph, &options, inputs, &(snug_tuning_observer){show_solver, print_step, warn_once, &totals},
                    &error),
          &error);
    if (totals.problems)
        printf("%5s  %-20s %9.3f  %-20s %9.3f\n", "all", "", totals.untuned * 1e3, "", totals.best * 1e3);
    else
        puts("The graph has no convolution to tune.");
}

const Command tune_command = {
    .name = "tune",
    .operands = "GRAPH",
    .summary = "Times every solver on a graph's convolutions, and stores the results for later compilations.",
    .example = "snug tune resnet50.onnx --threads 2",
    .min_operands = 1,
    .max_operands = 1,
    .flags = {graph_flags, compile_flags},
    .run = run,
};
