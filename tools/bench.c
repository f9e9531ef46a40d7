/* snug bench: times a graph, and measures the memory that it takes. */
#include <jansson.h>
#include <stdlib.h>
#include <unistd.h>

#include "api/program.h"
#include "base/units.h"
#include "operands.h"
#include "progress.h"

enum { LEAST_RUNS = 5, MOST_RUNS = 10000 };
static const double bench_seconds = 1;

typedef struct {
    Pool *pool;
    snug_program *program;
    const void **inputs;
    void **outputs;
    double first_result, median; /* seconds */
    int64_t runs, peak_resident;
} Bench;

static int64_t status_bytes(Pool *pool, const char *format) {
    FILE *status = fopen("/proc/self/status", "re");
    char line[256];
    long long kibibytes = -1;
    while (status && fgets(line, sizeof line, status) && sscanf(line, format, &kibibytes) != 1) continue;
    if (status) fclose(status);
    if (kibibytes < 0) fail(pool, SNUG_IO, "cannot read the resident memory from /proc/self/status");
    return kibibytes * 1024;
}

/* A caller has its inputs in memory before it opens a model, so they count neither as time nor as memory. */
static void page_in(GivenInputs given) {
    for (int i = 0; i < given.count; i++) {
        MappedFile file = given.inputs[i].array.elements;
        for (size_t at = 0; at < file.size; at += getpagesize()) (void)((const volatile uint8_t *)file.data)[at];
    }
}

/* Does what an application would up to its first result, letting go of all that later runs do not need. */
static void start(Bench *bench, const Args *args, const snug_options *options) {
    Pool *source = pool_child(bench->pool);
    double opened = seconds_now();
    const snug_graph *graph = load_graph(source, args);
    bench->program = compile_graph(bench->pool, graph, options);
    double compiling = seconds_now() - opened;

    bench->inputs = input_values(args, source, graph, bench->program);

    snug_error error;
    double binding = seconds_now();
    check(bench->pool, snug_bind(bench->program, bench->inputs, &error), &error);
    pool_free(source);
    bench->outputs = output_buffers(bench->pool, bench->program);
    check(bench->pool, snug_execute(bench->program, bench->inputs, bench->outputs, NULL, &error), &error);
    bench->first_result = compiling + (seconds_now() - binding);
}

static void measure_median(Bench *bench) {
    double *times = NEW(bench->pool, double, MOST_RUNS), begun = seconds_now(), total = 0;
    while (bench->runs < LEAST_RUNS || (total < bench_seconds && bench->runs < MOST_RUNS)) {
        times[bench->runs++] = time_run(bench->pool, bench->program, bench->inputs, bench->outputs, NULL);
        total = seconds_now() - begun;
        show_progress("timing", (int64_t)(1000 * total / bench_seconds), 1000);
    }
    clear_progress();
    qsort(times, bench->runs, sizeof *times, compare_doubles);
    bench->median = (times[(bench->runs - 1) / 2] + times[bench->runs / 2]) / 2;
}

/* ---- Profiles ---- */

typedef struct {
    double gap; /* seconds above the floor; first, to sort by */
    StepProfile profile;
    const Node *step;
} Row;

typedef struct {
    Row *rows; /* the widest gap last */
    int count;
} Profile;

static Profile measure_profile(const Bench *bench) {
    const Graph *g = bench->program->plan->graph;
    StepProfile *steps = NEW(bench->pool, StepProfile, g->n_nodes);
    snug_error error;
    check(bench->pool, profile_program(bench->program, bench->inputs, bench->outputs, steps, &error), &error);
    Profile profile = {NEW(bench->pool, Row, g->n_nodes)};
    EACH_NODE (node, g) {
        StepProfile step = steps[node->id];
        if (step.seconds > 0) profile.rows[profile.count++] = (Row){step.seconds - step.floor_seconds, step, node};
    }
    qsort(profile.rows, profile.count, sizeof *profile.rows, compare_doubles);
    return profile;
}

static double gflops(StepProfile step) { return step.flops / step.seconds * 1e-9; }
static const char *origin(const Node *step) { return step->origin ? step->origin : ""; }

/* ---- Reports ---- */

static void print_text(const Bench *bench, Profile profile) {
    Pool *pool = bench->pool;
    printf("median         %.3f ms of %lld runs\n", bench->median * 1e3, (long long)bench->runs);
    printf("first result   %.3f ms\n", bench->first_result * 1e3);
    printf("arena          %s\n", size_text(pool, (int64_t)snug_arena_bytes(bench->program)));
    printf("persistent     %s\n", size_text(pool, (int64_t)snug_persistent_bytes(bench->program)));
    printf("peak resident  %s\n", size_text(pool, bench->peak_resident));
    if (profile.count)
        printf("\n%5s %8s %8s %8s  %-16s %-18s %s\n", "step", "ms", "floor", "GFLOP/s", "solver", "result", "from");
    for (int i = profile.count - 1; i >= 0; i--) {
        Row row = profile.rows[i];
        printf("%5d %8.3f %8.3f %8.1f  %-16s %-18s %.30s\n", row.step->id, row.profile.seconds * 1e3,
               row.profile.floor_seconds * 1e3, gflops(row.profile), row.step->offer->name,
               shape_text(pool, &row.step->shape), origin(row.step));
    }
}

static json_t *profile_json(Pool *pool, Profile profile) {
    json_t *steps = json_array();
    for (int i = profile.count - 1; i >= 0; i--) {
        Row row = profile.rows[i];
        json_array_append_new(steps,
                              json_pack("{si sf sf sf ss ss so?}", "step", row.step->id, "ms",
                                        row.profile.seconds * 1e3, "floor_ms", row.profile.floor_seconds * 1e3,
                                        "gflops", gflops(row.profile), "solver", row.step->offer->name, "shape",
                                        shape_text(pool, &row.step->shape), "from", json_string(origin(row.step))));
    }
    return steps;
}

static void print_json(const Bench *bench, Profile profile) {
    json_t *report = json_pack("{sf sf sI sI sI sI so*}", "median_ms", bench->median * 1e3, "first_result_ms",
                               bench->first_result * 1e3, "arena_bytes", (json_int_t)snug_arena_bytes(bench->program),
                               "persistent_bytes", (json_int_t)snug_persistent_bytes(bench->program), "peak_rss_bytes",
                               (json_int_t)bench->peak_resident, "runs", (json_int_t)bench->runs, "steps",
                               profile.rows ? profile_json(bench->pool, profile) : NULL);
    if (!report) fail(bench->pool, SNUG_NO_MEMORY, "out of memory");
    json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    json_decref(report);
    putchar('\n');
}

static void run(const Args *args) {
    Bench bench = {args->pool};
    snug_options options = compile_options(args);
    page_in(given_inputs(args));
    int64_t resident = status_bytes(args->pool, "VmRSS: %lld");
    start(&bench, args, &options);
    measure_median(&bench);
    bench.peak_resident = status_bytes(args->pool, "VmHWM: %lld") - resident;
    Profile profile = flag(args, "profile") ? measure_profile(&bench) : (Profile){0};
    (flag(args, "json") ? print_json : print_text)(&bench, profile);
}

static const Flag flags[] = {
    {"json", NULL, "print the figures as JSON"},
    {"profile", NULL, "add each step's time, floor, GFLOP/s and solver"},
    {NULL},
};

const Command bench_command = {
    .name = "bench",
    .operands = "GRAPH",
    .summary = "Times a graph for about a second, and measures its memory.",
    .example = "snug bench resnet50.onnx --threads 2 --arena-limit 2MiB --profile",
    .min_operands = 1,
    .max_operands = 1,
    .flags = {flags, graph_flags, compile_flags},
    .run = run,
};
