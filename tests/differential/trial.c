#include "trial.h"

#include <math.h>
#include <omp.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include "api/program.h"
#include "backend/execute.h"
#include "backend/solver.h"
#include "formats/dump/survey.h"
#include "graph/reference.h"

enum { POISON = 0xFF }; /* NaN in every float type */
enum { SEEDS_PER_NAN = 11 };

typedef struct {
    char *start;
    int64_t bytes;
} Pages;

static void unmap(void *pages) { munmap(((Pages *)pages)->start, ((Pages *)pages)->bytes); }

/* Poisoned memory, or else a read-only copy of `fixed`. */
static void *guarded(const Trial *t, int64_t bytes, const void *fixed) {
    int64_t page = getpagesize(), inside = round_up(bytes, page);
    char *start = mmap(NULL, inside + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) fail(t->pool, SNUG_NO_MEMORY, "cannot map %lld bytes", (long long)bytes);
    pool_defer(t->pool, unmap, pool_copy(t->pool, &(Pages){start, inside + 2 * page}, 1, sizeof(Pages)));
    mprotect(start + page, inside, PROT_READ | PROT_WRITE);
    char *memory = start + page + (t->seed % 4 ? inside - bytes : 0);
    if (!fixed) return memset(memory, POISON, bytes);
    memcpy(memory, fixed, bytes);
    mprotect(start + page, inside, PROT_READ);
    return memory;
}

static int64_t bytes_in(const snug_tensor *tensor) { return (int64_t)snug_tensor_bytes(tensor); }
static int64_t elements_in(const snug_tensor *tensor) { return bytes_in(tensor) * 8 / dtypes[tensor->dtype].bits; }

/* A number that the sketch has noted in a tensor's description. */
static double noted(const Trial *t, const char *name, const char *key, double fallback) {
    size_t index, k;
    const json_t *op, *tensor;
    json_array_foreach(json_object_get(t->graph, "graph"), index, op) for (int side = 0; side < 2; side++)
        json_array_foreach(
            json_object_get(op, side ? "outputs" : "inputs"), k,
            tensor) if (json_integer_value(json_object_get(tensor, "id")) == strtol(name, NULL, 10) &&
                        json_object_get(tensor, key)) return json_number_value(json_object_get(tensor, key));
    return fallback;
}

static const void *values_of(const Trial *t, const snug_tensor *tensor) {
    Dice dice = seeded_dice(t->seed << 16 | strtol(tensor->name, NULL, 10));
    Dtype dtype = tensor->dtype;
    double scale = noted(t, tensor->name, "scale", is_float(dtype) ? 1 : 9);
    int64_t count = elements_in(tensor);
    void *data = NEW(t->pool, char, bytes_in(tensor));
    for (int64_t i = 0; i < count; i++)
        store_number(dtype, data, i,
                     is_float(dtype) ? (Number){.f = scale * (2 * erand48(dice.state) - 1)}
                                     : (Number){.i = roll(&dice, -(int64_t)scale, (int64_t)scale)});
    if (t->seed % SEEDS_PER_NAN == SEEDS_PER_NAN - 1 && !strcmp(tensor->name, "0") && count)
        store_number(dtype, data, roll(&dice, 0, count - 1), (Number){.f = one_in(&dice, 2) ? NAN : INFINITY});
    return guarded(t, bytes_in(tensor), data);
}

Trial start_trial(Pool *pool, const json_t *graph, uint64_t seed) {
    Trial t = {pool, graph, seed, read_sketch(pool, graph)};
    const Graph *ports = expand(pool, t.model);
    for (int i = 0; i < ports->n_inputs; i++) {
        const snug_tensor *port = &ports->inputs[i].tensor;
        ModelTensor *known = model_tensor(t.model, port->name);
        Dice dice = seeded_dice(seed + strtol(port->name, NULL, 10));
        if (port->constant && !known->tensor.strided && one_in(&dice, 2)) known->data = values_of(&t, port);
    }
    Graph *g = expand(pool, t.model);
    t.inputs = NEW(pool, const void *, g->n_inputs);
    for (int i = 0; i < g->n_inputs; i++) t.inputs[i] = values_of(&t, &g->inputs[i].tensor);
    t.expected = NEW(pool, void *, g->n_outputs);
    for (int i = 0; i < g->n_outputs; i++) t.expected[i] = guarded(&t, bytes_in(&g->outputs[i].tensor), NULL);
    reference_run(g, t.inputs, t.expected);
    return t;
}

static double element(const snug_tensor *port, const void *data, int64_t index) {
    if (port->dtype == SNUG_F32) return ((const float *)data)[index]; /* the usual case, without a call */
    return as_double(port->dtype, load_number(port->dtype, data, index));
}

/* Gaps in a port's layout hold the poison on both sides. */
void check_output(const Trial *t, const snug_tensor *port, const void *found, const void *expected) {
    int64_t count = elements_in(port);
    double largest = 1;
    for (int64_t i = 0; i < count; i++) {
        double size = fabs(element(port, expected, i));
        if (size > largest && size < INFINITY) largest = size;
    }
    double allowed = largest * noted(t, port->name, "tolerance", 0);
    for (int64_t i = 0; i < count; i++) {
        double x = element(port, found, i), y = element(port, expected, i);
        if (x != y && !(isnan(x) && isnan(y)) && !(fabs(x - y) <= allowed))
            fail(t->pool, SNUG_INTERNAL, "element %lld of tensor %s is %.9g, not %.9g", (long long)i, port->name, x, y);
    }
}

static void require_same_bits(const Trial *t, Outcome a, void *const *outputs, const char *when) {
    for (size_t i = 0; i < snug_output_count(a.program); i++) {
        const snug_tensor *port = snug_output(a.program, i);
        if (!memcmp(a.outputs[i], outputs[i], bytes_in(port))) continue;
        for (int64_t k = 0, count = elements_in(port); k < count; k++) {
            Number x = load_number(port->dtype, a.outputs[i], k), y = load_number(port->dtype, outputs[i], k);
            if (x.i == y.i || (is_float(port->dtype) && isnan(x.f) && isnan(y.f))) continue;
            fail(t->pool, SNUG_INTERNAL, "element %lld of tensor %s changes from %.9g to %.9g %s", (long long)k,
                 port->name, as_double(port->dtype, x), as_double(port->dtype, y), when);
        }
    }
}

static void execute_lanes_backwards(const Execution *execution, const Stage *stage) {
    for (const Phase *phase = stage->phases; phase < stage->phases + stage->n_phases; phase++)
        for (int lane = phase->n_lanes; lane--;) {
            Stage alone = {.phases = &(Phase){&phase->lanes[lane], 1}, .n_phases = 1};
            execute_block(execution, &(Block){&alone, 1, .threads = 1});
        }
}

/* Before each stage, the arena's dead bytes are overwritten and, under ASan, made unreadable. */
static void execute_in_stages(const Trial *t, const Execution *execution) {
    const Plan *plan = execution->plan;
    int64_t bytes = plan->main.arena_bytes;
    char *arena = execution->arena, *before = NEW(t->pool, char, bytes);
    Survey survey = survey_plan(t->pool, plan);
    for (int stage = 0; stage < plan->main.n_stages; stage++) {
        memcpy(before, arena, bytes);
        memset(arena, POISON, bytes);
        ASAN_POISON_MEMORY_REGION(arena, bytes);
        for (int i = 0; i < survey.n_buffers; i++) {
            const Buffer *b = survey.buffers[i].buffer;
            if (b->class != BUFFER_TEMPORARY || stage < b->first || stage > b->last) continue;
            ASAN_UNPOISON_MEMORY_REGION(arena + b->offset, b->size);
            if (b->first < stage) memcpy(arena + b->offset, before + b->offset, b->size);
        }
        execute_lanes_backwards(execution, &plan->main.stages[stage]);
        ASAN_UNPOISON_MEMORY_REGION(arena, bytes);
    }
}

static void *copy_on_gpu(const Trial *t, const Gpu *gpu, const void *data, int64_t bytes) {
    void *copy = gpu->allocate(t->pool, gpu, bytes);
    gpu->copy(t->pool, gpu, copy, data, bytes);
    return copy;
}

/* On tensors in the GPU's memory, where an input that is in its pair's output stays in it. */
static void enqueue(const Trial *t, const snug_program *program, const void **inputs, void **outputs, void *arena) {
    const Gpu *gpu = program->gpu;
    size_t n_outputs = snug_output_count(program);
    void **results = NEW(t->pool, void *, n_outputs);
    for (size_t i = 0; i < n_outputs; i++)
        results[i] = copy_on_gpu(t, gpu, outputs[i], bytes_in(snug_output(program, i)));
    for (size_t i = 0; i < snug_input_count(program); i++) {
        size_t pair = 0;
        while (pair < n_outputs && outputs[pair] != inputs[i]) pair++;
        if (inputs[i])
            inputs[i] =
                pair < n_outputs ? results[pair] : copy_on_gpu(t, gpu, inputs[i], bytes_in(snug_input(program, i)));
    }
    snug_error error;
    check(t->pool, snug_enqueue(program, inputs, results, arena, NULL, &error), &error);
    check(t->pool, snug_wait(program, NULL, &error), &error);
    for (size_t i = 0; i < n_outputs; i++)
        gpu->copy(t->pool, gpu, outputs[i], results[i], bytes_in(snug_output(program, i)));
}

/* The first run is a caller's. The second has the pairs in place, and goes stage by stage. */
static void **execute(const Trial *t, const snug_program *program, const void **given, bool second) {
    const void **inputs = pool_copy(t->pool, given, (int64_t)snug_input_count(program), sizeof *given);
    void **outputs = NEW(t->pool, void *, snug_output_count(program));
    for (size_t i = 0; i < snug_output_count(program); i++)
        outputs[i] = guarded(t, bytes_in(snug_output(program, i)), NULL);
    size_t n_pairs;
    const snug_inplace_pair *pairs = snug_inplace_pairs(program, &n_pairs);
    for (size_t i = 0; second && i < n_pairs; i++) {
        const snug_tensor *port = snug_output(program, pairs[i].output);
        Shape shape = shape_from(port->rank, port->shape);
        if (bytes_of(port->dtype, volume(&shape)) < bytes_in(port)) continue; /* its gaps would lose their poison */
        inputs[pairs[i].input] = memcpy(outputs[pairs[i].output], given[pairs[i].input], bytes_in(port));
    }
    snug_error error;
    void *arena = guarded(t, round_up((int64_t)snug_arena_bytes(program), SNUG_ALIGNMENT), NULL);
    if (program->gpu) arena = copy_on_gpu(t, program->gpu, arena, (int64_t)snug_arena_bytes(program));
    if (second && program->gpu)
        enqueue(t, program, inputs, outputs, arena);
    else if (second)
        execute_in_stages(t, &(Execution){program->plan, inputs, outputs, program->addresses, arena});
    else
        check(t->pool, snug_execute(program, inputs, outputs, arena, &error), &error);
    return outputs;
}

Outcome run_trial(const Trial *t, snug_options options) {
    Pool *pool = t->pool;
    const char *place = pool_printf(pool, "--threads %d --planner %s --arena-limit %lld --solver %s --isa %s%s",
                                    options.threads, (const char *[]){"packed", "refcount", "none"}[options.planner],
                                    (long long)options.arena_limit, options.solver ? options.solver : "any",
                                    options.isa ? options.isa : "any", options.exact ? " --exact" : "");
    set_place(pool, place);
    Outcome outcome;
    snug_error error;
    options.caller_arena = true;
    check(t->pool, snug_compile(t->model, &options, &outcome.program, &error), &error);
    pool_defer(pool, free_program, outcome.program);
    const snug_program *program = outcome.program;
    if (options.arena_limit > 0 && (int64_t)snug_arena_bytes(program) > options.arena_limit)
        fail(pool, SNUG_INTERNAL, "the arena has %zu bytes", snug_arena_bytes(program));

    const void **inputs = pool_copy(pool, t->inputs, (int64_t)snug_input_count(program), sizeof *inputs);
    check(t->pool, snug_bind(outcome.program, inputs, &error), &error);
    for (size_t i = 0; i < snug_input_count(program); i++)
        if (snug_input(program, i)->constant) inputs[i] = NULL;
    outcome.outputs = execute(t, program, inputs, false);
    for (size_t i = 0; i < snug_output_count(program); i++)
        check_output(t, snug_output(program, i), outcome.outputs[i], t->expected[i]);
    require_same_bits(t, outcome, execute(t, program, inputs, true), "in a second run, with the pairs in place");
    return outcome;
}

const char *random_solver(Pool *pool, Dice *dice) {
    const char *chosen = NULL;
    for (int i = 0, seen = 0; solvers[i]; i++)
        for (int variant = 0; variant < solvers[i]->variants; variant++)
            if ((solvers[i]->prim == PRIM_CONV || one_in(dice, 4)) && one_in(dice, ++seen))
                chosen = pool_printf(pool, "%s:%d", solvers[i]->name, variant);
    return chosen;
}

void run_trials(const Trial *t) {
    static const char *const isas[] = {NULL, "avx2", "baseline"};
    Dice dice = seeded_dice(~t->seed);
    /* Waking a team takes longer than a small graph, so most seeds get a team of one for all their lanes. */
    omp_set_max_active_levels(one_in(&dice, 8));
    snug_options options = {.threads = roll(&dice, 1, 4), .isa = isas[roll(&dice, 0, COUNT(isas) - 1)]};
    options.exact = one_in(&dice, 4);
    Outcome usual = run_trial(t, options);

    snug_options other = options;
    other.threads = roll(&dice, 1, 7);
    other.planner = roll(&dice, SNUG_PLANNER_PACKED, SNUG_PLANNER_NONE);
    require_same_bits(t, usual, run_trial(t, other).outputs,
                      pool_printf(t->pool, "after --threads %d", options.threads));

    if (one_in(&dice, 2)) options.solver = random_solver(t->pool, &dice);
    if (one_in(&dice, 6)) options.planner = other.planner;
    options.arena_limit = SNUG_SMALLEST;
    int64_t least = (int64_t)snug_arena_bytes(run_trial(t, options).program);
    options.arena_limit = roll(&dice, least, max64(least, (int64_t)snug_arena_bytes(usual.program)));
    run_trial(t, options);
}

void run_gpu_trials(const Trial *t) {
    Dice dice = seeded_dice(~t->seed);
    snug_options options = {.device = SNUG_CUDA};
    const Graph *g = run_trial(t, options).program->plan->graph;
    bool has_products = false;
    EACH_NODE (node, g) has_products |= is_tunable(node->prim, true) && !node->constant;
    if (!has_products) return;
    int seen = 0;
    for (Candidate c = {.on_gpu = true}; next_candidate(&c);)
        EACH_NODE (node, g)
            if (node->prim == c.solver->prim && is_tunable(node->prim, true) && one_in(&dice, ++seen))
                options.solver = pool_printf(t->pool, "%s:%d", c.solver->name, c.variant);
    options.isa = one_in(&dice, 3) ? "sm_80" : NULL;
    options.planner = roll(&dice, SNUG_PLANNER_PACKED, SNUG_PLANNER_NONE);
    run_trial(t, options);
}
