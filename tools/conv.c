/* snug conv: runs every solver on single convolutions. */
#include <math.h>
#include <stdlib.h>

#include "api/program.h"
#include "backend/edge_guard.h"
#include "backend/tuning_keys.h"
#include "base/units.h"
#include "conv_report.h"
#include "formats/ports.h"
#include "graph/reference.h"
#include "load.h"
#include "progress.h"

/* One problem in one direction. */
typedef struct {
    Pool *pool;
    const Args *args;
    const ConvProblem *problem;
    Source source;
    snug_options options;
    Graph *graph;
    const void **inputs;
    void **outputs, **expected;
} Case;

/* ---- Running ---- */

/* A large tensor repeats its start, with a period that no likely slip in an index is a multiple of. */
static void fill_random(const Port *port, char *data, unsigned short *state) {
    enum { PRIME = 1000003 };
    Dtype dtype = port->tensor.dtype;
    int64_t size = bytes_of(dtype, 1), period = min64(PRIME * size, port->bytes);
    for (int64_t i = 0; i < period / size; i++)
        store_number(dtype, data, i,
                     is_float(dtype) ? (Number){.f = 2 * erand48(state) - 1}
                                     : (Number){.i = (int8_t)(nrand48(state) >> 16)});
    for (int64_t at = period; at < port->bytes; at += period) memcpy(data + at, data, min64(period, port->bytes - at));
}

static void prepare_data(Case *c) {
    Graph *g = c->graph;
    void **inputs = zeroed_ports(c->pool, g->inputs, g->n_inputs);
    unsigned short state[3] = {1, 2, 3};
    for (int i = 0; i < g->n_inputs; i++) fill_random(&g->inputs[i], inputs[i], state);
    c->inputs = (const void **)inputs;
    c->outputs = zeroed_ports(c->pool, g->outputs, g->n_outputs);
    if (choice_flag(c->args, "verify")) return;
    c->expected = zeroed_ports(c->pool, g->outputs, g->n_outputs);
    reference_run(g, c->inputs, c->expected);
}

/* Two roundings of one sum to a narrow type may differ by a unit in the last place. */
static double tolerance(const Case *c, Dtype dtype) {
    if (dtype == SNUG_F32 && c->options.device != SNUG_CPU && c->options.tf32) dtype = SNUG_F16;
    return dtype == SNUG_F32 ? 1e-5 : dtype == SNUG_F16 ? 0x1p-10 : dtype == SNUG_BF16 ? 0x1p-7 : 0;
}

static void verify(const Case *c, Result *result) {
    result->verified = true;
    for (int i = 0; i < c->graph->n_outputs; i++) {
        const Port *port = &c->graph->outputs[i];
        Dtype dtype = port->tensor.dtype;
        double difference = 0, norm = 0;
        for (int64_t at = 0, count = port->bytes / bytes_of(dtype, 1); at < count; at++) {
            double want = as_double(dtype, load_number(dtype, c->expected[i], at));
            double got = as_double(dtype, load_number(dtype, c->outputs[i], at));
            difference += (got - want) * (got - want);
            norm += want * want;
        }
        double error = difference == 0 ? 0 : sqrt(difference / norm);
        result->wrong |= !(error <= tolerance(c, dtype));
        if (!(error <= result->error) && !isnan(result->error)) result->error = error;
    }
}

static void *poisoned_arena(Pool *pool, const snug_program *program) {
    int64_t bytes = (int64_t)snug_arena_bytes(program);
    if (!bytes) return NULL;
    void *arena = memset(allocate_block(pool, &(snug_allocator){0}, bytes), 0xff, bytes);
    if (!program->gpu) return arena;
    void *on_gpu = program->gpu->allocate(pool, program->gpu, bytes);
    program->gpu->copy(pool, program->gpu, on_gpu, arena, bytes);
    return on_gpu;
}

/* The first run starts from NaN in the outputs and the arena, and is the one that is verified. */
static void run_solver(const Case *c, Result *result) {
    Pool *pool = pool_child(c->pool);
    snug_options options = c->options;
    options.solver = result->solver;
    options.caller_arena = true;
    snug_program *program = compile_in_pool(pool, c->source, options);
    if (program->has_constant_inputs) bind_constants(pool, program, c->inputs);
    result->workspace = (int64_t)snug_arena_bytes(program);
    result->packed = (int64_t)snug_persistent_bytes(program);
    void *arena = poisoned_arena(pool, program);
    for (int i = 0; i < c->graph->n_outputs; i++) memset(c->outputs[i], 0xff, c->graph->outputs[i].bytes);
    result->seconds = time_run(pool, program, c->inputs, c->outputs, arena);
    if (c->expected) verify(c, result);
    double deadline = seconds_now() + 1;
    for (int64_t left = integer_flag(c->args, "iter", 10, 0, INT32_MAX); left && seconds_now() < deadline; left--)
        result->seconds = fmin(result->seconds, time_run(pool, program, c->inputs, c->outputs, arena));
    pool_free(pool);
}

/* ---- The command ---- */

/* The rewrites may add one of a single pixel. */
static const Node *conv_in(const Graph *g) {
    const Node *largest = NULL;
    EACH_NODE (node, g)
        if (node->prim == PRIM_CONV && !node->constant && !is_edge_guard(node) &&
            (!largest || volume(&node->shape) >= volume(&largest->shape)))
            largest = node;
    if (!largest) fail(g->pool, SNUG_INTERNAL, "the convolution was optimised away");
    return largest;
}

/* A row per variant that accepts, or else one that says why the solver declines. */
static Result *list_solvers(const Case *c, int *count) {
    Pool *pool = c->pool;
    snug_options options = c->options;
    options.solver = NULL;
    options.plan_only = true;
    const snug_program *usual = compile_in_pool(pool, c->source, options);
    warn_once(NULL, snug_program_warning(usual));
    const Offer *choice = conv_in(usual->plan->graph)->offer;
    const Node *node = conv_in(lower_until(pool, c->source, &options, "copies"));
    Preferences preferences = preferences_of(pool, &options, NULL);
    const char *wanted = c->options.solver;
    Result *results = NULL;
    const Solver *listed = NULL;
    for (Candidate k = {.on_gpu = preferences.gpu}; next_candidate(&k);) {
        Result r = {candidate_name(pool, k), .chosen = is_offer_of(choice, k)};
        if (wanted ? !is_named(k, wanted) : !r.chosen && (flag(c->args, "chosen") || k.solver->prim != PRIM_CONV))
            continue;
        r.declined = ask_solver(pool, node, &preferences, k, INFINITY, &(Proposal){0});
        if (r.declined && k.solver == listed) continue;
        if (r.declined) r.solver = wanted ? wanted : k.solver->name;
        if (k.solver == listed && results[*count - 1].declined)
            results[*count - 1] = r;
        else
            APPEND(pool, results, *count, r);
        listed = k.solver;
    }
    return results;
}

/* Returns how many solvers were wrong. */
static int run_case(const Args *args, const ConvProblem *problem, int number, int total) {
    Pool *pool = pool_child(args->pool);
    Case c = {pool, args, problem, {conv_graph, problem}, compile_options(args)};
    set_place(pool, pool_text(args->pool, *problem->name ? problem->name : descriptor_of(pool, problem)));
    show_progress("reference", number, total);
    c.graph = conv_graph(pool, problem);
    if (c.options.solver) check_solver_name(pool, c.options.solver, c.options.device != SNUG_CPU);
    prepare_data(&c);
    if (choice_flag(args, "search"))
        tune_source(pool, c.source, c.options, c.inputs, &(snug_tuning_observer){.warning = warn_once});
    int count = 0, wrong = 0;
    Result *results = list_solvers(&c, &count);
    for (Result *r = results; r < results + count; r++) {
        show_progress(r->solver, number, total);
        if (!r->declined) run_solver(&c, r);
        wrong += r->wrong;
    }
    clear_progress();
    (flag(args, "json") ? print_conv_json : print_conv_text)(pool, problem, results, count);
    fflush(stdout);
    set_place(pool, NULL);
    pool_free(pool);
    return wrong;
}

/* A line from a log may keep its first words: ./bin/MIOpenDriver convfp16 ... */
static ConvProblems read_problems(Args args) {
    const char *driver = args.typed;
    for (; args.n_operands && (is_conv_driver(*args.operands) || !strcmp(basename(*args.operands), "MIOpenDriver"));
         args.n_operands--, args.operands++)
        if (is_conv_driver(*args.operands)) driver = *args.operands;
    ConvProblem problem = read_miopen_problem(&args, driver);
    problem.variable_weights = flag(&args, "variable-weights");
    if (!args.n_operands && !flag(&args, "batch")) return with_benchdnn_options(&args, &problem);
    if (given_shape_flag(&args))
        usage_error(&args, "--%s cannot be combined with descriptors", given_shape_flag(&args));
    if (!flag(&args, "forw")) problem.directions = 1U << CONV_FORWARD;
    return read_benchdnn_problems(&args, &problem);
}

static void run(const Args *args) {
    ConvProblems list = read_problems(*args);
    int wrong = 0;
    for (int i = 0; i < list.count; i++) {
        ConvProblem problem = list.problems[i];
        problem.batch = min64(problem.batch, integer_flag(args, "max-batch", INT32_MAX, 1, INT32_MAX));
        for (problem.direction = 0; problem.direction <= CONV_BACKWARD_WEIGHTS; problem.direction++)
            if (problem.directions >> problem.direction & 1) wrong += run_case(args, &problem, i, list.count);
    }
    if (wrong) fail(args->pool, SNUG_INTERNAL, "%d results differ from the reference", wrong);
}

static const Flag flags[] = {
    {"json", NULL, "print a line of JSON per problem and direction"},
    {"chosen", NULL, "run only the solver that a compilation would choose"},
    {"max-batch", "N", "reduce larger batches to this"},
    {"variable-weights", NULL, "pack the weights on every run, as in training"},
    {NULL},
};

const Command conv_command = {
    .name = "conv",
    .operands = "[DESCRIPTOR|BATCH_FILE|LOG]...",
    .summary = "Verifies and times every solver on a convolution. Also convfp16, convbfp16 and convint8.",
    .example = "snug conv -F 2 -n 128 -c 256 -H 17 -W 17 -k 128 -y 1 -x 7 -p 0 -q 3",
    .max_operands = INT32_MAX,
    .flags = {flags, benchdnn_flags, miopen_flags, compile_flags},
    .run = run,
};
