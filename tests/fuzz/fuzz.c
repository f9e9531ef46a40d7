/* A libFuzzer target for every reader; $SNUG_FUZZ says which. A refusal is fine, unless it is an internal error. */
#include <stdlib.h>
#include <unistd.h>

#include "../../tools/conv_problem.h"
#include "api/program.h"
#include "formats/npy.h"
#include "formats/ports.h"
#include "formats/saved.h"
#include "formats/saved_schema.h"

#define INPUT "input" /* in the current directory, which the script makes for this alone */

enum { SMALL_BYTES = 1 << 20 };

static snug_program *compile(Pool *pool, Source source, bool plan_only) {
    snug_program *program;
    snug_error error;
    check(pool, compile_source(source, NULL, &(snug_options){.threads = 1, .plan_only = plan_only}, &program, &error),
          &error);
    pool_defer(pool, free_program, program);
    return program;
}

static bool is_quick(const Plan *plan) {
    double bytes = 0, seconds = 0;
    for (int i = 0; i < plan->n_buffers; i++) bytes += (double)plan->buffers[i].size;
    for (int i = 0; i < plan->main.n_stages; i++) seconds += plan->main.stages[i].seconds;
    for (int i = 0; i < plan->constants.n_stages; i++) seconds += plan->constants.stages[i].seconds;
    return bytes < SMALL_BYTES && seconds < 1e-3;
}

static void **buffers_for(Pool *pool, const Port *ports, int count) {
    void **buffers = NEW(pool, void *, count);
    for (int i = 0; i < count; i++) buffers[i] = port_buffer(pool, &ports[i].tensor);
    return buffers;
}

static void compile_and_run(Pool *pool, Source source) {
    snug_program *program = compile(pool, source, true);
    snug_error error;
    char *text;
    check(pool, snug_dump(program, NULL, &text, &error), &error);
    snug_text_free(text);
    if (!is_quick(program->plan)) return;
    program = compile(pool, source, false);
    const Graph *g = program->plan->graph;
    const void **inputs = (const void **)buffers_for(pool, g->inputs, g->n_inputs);
    check(pool, snug_bind(program, inputs, &error), &error);
    check(pool, snug_execute(program, inputs, buffers_for(pool, g->outputs, g->n_outputs), NULL, &error), &error);
}

static void read_graph(Pool *pool) {
    snug_graph *graph;
    snug_error error;
    check(pool, snug_graph_load(INPUT, &graph, &error), &error);
    pool_defer(pool, free_graph, graph);
    compile_and_run(pool, model_source(graph));
}

static void read_array(Pool *pool) {
    Array array = read_npy(pool, INPUT);
    snug_tensor port = {"x", SNUG_F16, array.shape.rank, .strided = true};
    memcpy(port.shape, array.shape.dim, sizeof port.shape);
    memcpy(port.strides, dense_strides(&array.shape).dim, sizeof port.strides);
    array_for_port(pool, &array, &port);
}

static void read_table(Pool *pool) {
    extern const Command pack_command;
    char *words[] = {"pack", INPUT, "--effort=0", "--output=/dev/null"};
    Args args = parse_args(&(Args){pool, &pack_command}, COUNT(words), words);
    pack_command.run(&args);
}

static void run_problem(Pool *pool, char *operand) {
    const Command command = {"conv", .max_operands = 1, .flags = {benchdnn_flags, miopen_flags}};
    Args args = {pool, &command, .operands = &operand, .n_operands = 1};
    ConvProblem defaults = read_miopen_problem(&args, "conv");
    ConvProblems list = read_benchdnn_problems(&args, &defaults);
    compile_and_run(pool, (Source){conv_graph, &list.problems[0]});
}

/* The script tunes this problem for the first input. */
static void read_timings(Pool *pool) {
    setenv("SNUG_TUNING_DB", INPUT, true);
    run_problem(pool, "mb1ic2oc2ih4kh3");
}

static void read_problems(Pool *pool) {
    MappedFile file = map_file(pool, INPUT);
    if (!memmem(file.data, file.size, "batch", 5)) run_problem(pool, INPUT); /* or it would read other files */
}

/* Makes a saved program's last checksum right again, or no change would get past it. */
static void reseal(uint8_t *data, size_t size) {
    Trailer trailer;
    if (size < sizeof trailer || !looks_saved((MappedFile){data, size})) return;
    size_t end = size - sizeof trailer;
    memcpy(&trailer, data + end, sizeof trailer);
    if (trailer.manifest_size > end) return;
    trailer.checksum = checksum(data + end - trailer.manifest_size, trailer.manifest_size, 0);
    memcpy(data + end, &trailer, sizeof trailer);
}

static void read_as(Pool *pool, const char *name) {
    static const struct {
        const char *name;
        void (*read)(Pool *pool);
    } readers[] = {{"json", read_graph}, {"onnx", read_graph},     {"saved", read_graph},      {"npy", read_array},
                   {"csv", read_table},  {"tuning", read_timings}, {"problems", read_problems}};
    for (int i = 0; name && i < COUNT(readers); i++)
        if (!strcmp(name, readers[i].name)) return readers[i].read(pool);
    fail(pool, SNUG_INTERNAL, "SNUG_FUZZ names no reader");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    snug_error error;
    Pool *pool = pool_create(&error);
    if (!setjmp(*on_failure(pool, &error))) {
        uint8_t *copy = pool_copy(pool, data, (int64_t)size, 1);
        reseal(copy, size);
        FILE *file = fopen(INPUT, "wb");
        if (!file || fwrite(copy, 1, size, file) != size || fclose(file)) abort();
        read_as(pool, getenv("SNUG_FUZZ"));
    }
    if (pool_abandon(pool) != SNUG_INTERNAL) return 0;
    fprintf(stderr, "%s\n", error.message);
    abort();
}
