#include "load.h"

#include <ctype.h>
#include <stdlib.h>
#include <unistd.h>

#include "formats/ports.h"
#include "graph/model.h"
#include "progress.h"

double time_run(Pool *pool, const snug_program *program, const void *const *inputs, void *const *outputs, void *arena) {
    snug_error error;
    double seconds = 0;
    check(pool, time_execution(program, inputs, outputs, arena, &seconds, &error), &error);
    return seconds;
}

void warn_once(void *context, const char *warning) {
    (void)context;
    static bool warned;
    if (!warning || warned) return;
    warned = true;
    clear_progress();
    fprintf(stderr, "snug: warning: %s\n", warning);
}

/* Tensors and files may both have '=' in their names. */
static const char *separator_before_file(const char *text) {
    for (const char *at = text; (at = strchr(at, '=')); at++)
        if (!access(at + 1, F_OK)) return at;
    return strrchr(text, '=');
}

static const char *name_before(const Args *args, const GivenFlag *given, const char *separator) {
    if (!separator) usage_error(args, "--%s takes %s, not '%s'", given->flag->name, given->flag->value, given->value);
    return pool_printf(args->pool, "%.*s", (int)(separator - given->value), given->value);
}

GivenInputs given_inputs(const Args *args) {
    static GivenInputs result; /* kept, since a pipe can be read only once */
    if (result.count) return result;
    Pool *pool = args->pool;
    for (const GivenFlag *given = args->given; given != args->given + args->n_given; given++) {
        if (strcmp(given->flag->name, "input") != 0) continue;
        const char *separator = separator_before_file(given->value), *name = name_before(args, given, separator);
        APPEND(pool, result.inputs, result.count, (GivenInput){name, read_npy(pool, separator + 1)});
    }
    return result;
}

static Shape parse_shape(const Args *args, const char *text) {
    Shape shape = {0};
    if (!strcmp(text, "scalar")) return shape;
    for (const char *at = text; isdigit((unsigned char)*at) && shape.rank < MAX_RANK; at++) {
        shape.dim[shape.rank++] = strtoll(at, (char **)&at, 10);
        if (!*at) return shape;
        if (!strchr("xX,", *at)) break;
    }
    usage_error(args, "'%s' is not a shape such as 1x3x224x224, with at most %d axes", text, MAX_RANK);
}

static bool is_open_shape(const snug_tensor *tensor) {
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == SNUG_UNKNOWN) return true;
    return tensor->rank == SNUG_UNKNOWN;
}

static void set_shape(Pool *pool, snug_graph *graph, const char *name, const Shape *shape) {
    snug_error error;
    check(pool, snug_graph_set_shape(graph, name, shape->rank, shape->dim, &error), &error);
}

/* A constant gets its value before compiling, and so does an input whose value decides a shape. */
static void apply_input(Pool *pool, snug_graph *graph, const GivenInput *given) {
    const ModelTensor *input = find_tensor(graph, given->name);
    if (!input) return;
    if (is_open_shape(&input->tensor)) set_shape(pool, graph, given->name, &given->array.shape);
    if (!input->data && !input->tensor.constant && !snug_graph_needs_value(graph, given->name)) return;
    snug_tensor tensor = resolved_input(graph, input);
    Shape shape = port_shape(&tensor), strides = dense_strides(&shape);
    memcpy(tensor.strides, strides.dim, sizeof tensor.strides);
    tensor.strided = true;
    snug_error error;
    check(pool, snug_graph_add_tensor(graph, &tensor, array_for_port(pool, &given->array, &tensor), &error), &error);
}

snug_graph *load_graph(Pool *pool, const Args *args) {
    snug_graph *graph;
    snug_error error;
    check(pool, snug_graph_load(args->operands[0], &graph, &error), &error);
    pool_defer(pool, free_graph, graph);
    GivenInputs arrays = given_inputs(args);
    for (int i = 0; i < arrays.count; i++) apply_input(pool, graph, &arrays.inputs[i]);
    for (const GivenFlag *given = args->given; given != args->given + args->n_given; given++) {
        if (strcmp(given->flag->name, "shape") != 0) continue;
        const char *separator = strrchr(given->value, '='), *name = name_before(args, given, separator);
        Shape shape = parse_shape(args, separator + 1);
        set_shape(pool, graph, name, &shape);
    }
    return graph;
}

static int64_t bytes_with_ports(Pool *pool, const Plan *plan) {
    int64_t bytes = plan->persistent_bytes + plan->main.arena_bytes;
    for (int i = 0; i < plan->graph->n_inputs; i++) bytes = checked_add(pool, bytes, plan->graph->inputs[i].bytes);
    for (int i = 0; i < plan->graph->n_outputs; i++) bytes = checked_add(pool, bytes, plan->graph->outputs[i].bytes);
    return bytes;
}

snug_program *compile_graph(Pool *pool, const snug_graph *graph, const snug_options *options) {
    snug_program *program;
    snug_error error;
    check(pool, snug_compile(graph, options, &program, &error), &error);
    pool_defer(pool, free_program, program);
    warn_once(NULL, snug_program_warning(program));
    if (!options->plan_only && !program->gpu) require_memory(pool, bytes_with_ports(pool, program->plan));
    return program;
}
