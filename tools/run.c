/* snug run: runs a graph once. */
#include <ctype.h>
#include <limits.h>
#include <math.h>

#include "api/program.h"
#include "formats/ports.h"
#include "graph/model.h"
#include "graph/reference.h"
#include "operands.h"

static double element(const Cursor *at, const void *data) {
    return as_double(at->port->dtype, load_number(at->port->dtype, data, at->offset));
}

/* ---- Results ---- */

/* For a classifier, these are the answer. */
static void print_largest(const snug_tensor *port, const void *data) {
    struct {
        double value;
        long long index;
    } top[5];
    int count = 0;
    long long index = 0;
    for (Cursor c = first_element(port); !c.done; next_element(&c), index++) {
        double x = element(&c, data);
        int at = count;
        while (at && x > top[at - 1].value) at--;
        if (at == COUNT(top) || isnan(x)) continue;
        count += count < COUNT(top);
        memmove(top + at + 1, top + at, (count - 1 - at) * sizeof *top);
        top[at].value = x;
        top[at].index = index;
    }
    for (int i = 0; i < count; i++) printf("%s %lld", i ? "" : ", largest at", top[i].index);
}

static void print_output(Pool *pool, const snug_tensor *port, const void *data) {
    Shape shape = port_shape(port);
    double lowest = NAN, highest = NAN, sum = 0;
    for (Cursor c = first_element(port); !c.done; next_element(&c)) {
        double x = element(&c, data);
        lowest = fmin(lowest, x);
        highest = fmax(highest, x);
        sum += x;
    }
    int64_t count = volume(&shape);
    printf("%s: %s %s", port->name, dtypes[port->dtype].name, shape_text(pool, &shape));
    if (count) printf(", min %.6g, max %.6g, mean %.6g", lowest, highest, sum / (double)count);
    if (count > 1 && count == shape.dim[shape.rank - 1]) print_largest(port, data);
    putchar('\n');
}

/* Percent-encodes what a file's name cannot hold or would hide. A name that is too long ends in the port's number. */
static const char *file_name(Pool *pool, const char *tensor, size_t port) {
    char *name = NEW(pool, char, 3 * strlen(tensor) + 1), *end = name;
    for (const unsigned char *c = (const unsigned char *)tensor; *c; c++) {
        bool encoded = *c == '/' || *c == '%' || iscntrl(*c) || (*c == '.' && end == name);
        end += sprintf(end, encoded ? "%%%02X" : "%c", *c);
    }
    if (strlen(name) + strlen(".npy") <= NAME_MAX) return pool_printf(pool, "%s.npy", name);
    return pool_printf(pool, "%.200s%%~%zu.npy", name, port);
}

/* ---- Verification ---- */

/* Two right answers differ by about the rounding of the narrowest type that a float is stored in on the way. */
static double tolerance_of(const Graph *g, bool multiplies_tf32) {
    static const double by_type[DTYPE_COUNT] = {
        [SNUG_F16] = 4e-3, [SNUG_BF16] = 3e-2, [SNUG_F8_E4M3] = 6e-2, [SNUG_F8_E5M2] = 1e-1,
        [SNUG_S8] = 2e-2,  [SNUG_U8] = 2e-2,   [SNUG_S4] = 1e-1,      [SNUG_U4] = 1e-1,
    };
    double tolerance = multiplies_tf32 ? by_type[SNUG_F16] : 1e-4;
    EACH_NODE (node, g)
        if (is_step(node) && node->n_in && is_float(node->in[0]->dtype))
            tolerance = fmax(tolerance, by_type[node->dtype]);
    return tolerance;
}

/* The relative L2 error; infinite if a NaN or an infinity is out of place. */
static double relative_error(const snug_tensor *port, const void *got, const void *expected) {
    double error = 0, size = 0;
    for (Cursor c = first_element(port); !c.done; next_element(&c)) {
        double x = element(&c, got), y = element(&c, expected);
        if (isfinite(x) && isfinite(y)) {
            error += (x - y) * (x - y);
            size += y * y;
        } else if (x != y && !(isnan(x) && isnan(y))) {
            return INFINITY;
        }
    }
    return error ? sqrt(error / size) : 0;
}

static void verify(Pool *pool, const snug_graph *graph, const snug_program *program, const void *const *inputs,
                   void *const *outputs) {
    Graph *g = expand(pool, graph);
    void **expected = output_buffers(pool, program);
    reference_run(g, inputs, expected);
    double tolerance = tolerance_of(g, program->gpu && program->options.tf32), worst = 0;
    for (size_t i = 0; i < snug_output_count(program); i++) {
        const snug_tensor *port = snug_output(program, i);
        double error = relative_error(port, outputs[i], expected[i]);
        if (error > tolerance)
            fail(pool, SNUG_INTERNAL, "output '%s' differs from the reference: relative error %.1e, allowed %.0e",
                 port->name, error, tolerance);
        worst = fmax(worst, error);
    }
    printf("verified: relative error %.1e against the reference, allowed %.0e\n", worst, tolerance);
}

static void run(const Args *args) {
    Pool *pool = args->pool;
    snug_options options = compile_options(args);
    const snug_graph *graph = load_graph(pool, args);
    snug_program *program = compile_graph(pool, graph, &options);
    const void **inputs = input_values(args, pool, graph, program);
    void **outputs = output_buffers(pool, program);
    const char *directory = flag(args, "output-dir");
    if (directory && !*directory) usage_error(args, "--output-dir is empty");
    if (directory) make_directories(pool, directory);

    snug_error error;
    check(pool, snug_bind(program, inputs, &error), &error);
    check(pool, snug_execute(program, inputs, outputs, NULL, &error), &error);
    for (size_t i = 0; i < snug_output_count(program); i++) {
        const snug_tensor *port = snug_output(program, i);
        print_output(pool, port, outputs[i]);
        if (directory)
            write_npy(pool, pool_printf(pool, "%s/%s", directory, file_name(pool, port->name, i)), port, outputs[i]);
    }
    fflush(stdout);
    if (flag(args, "verify")) verify(pool, graph, program, inputs, outputs);
}

static const Flag flags[] = {
    {"output-dir", "DIR", "write each output to DIR/NAME.npy"},
    {"verify", NULL, "compare the outputs with those of the reference solvers"},
    {NULL},
};

const Command run_command = {
    .name = "run",
    .operands = "GRAPH",
    .summary = "Runs a graph once, and prints a line for each output.",
    .example = "snug run resnet50.onnx --input x=photo.npy --output-dir results --verify",
    .min_operands = 1,
    .max_operands = 1,
    .flags = {flags, graph_flags, compile_flags},
    .run = run,
};
