/* snug compile: saves a program with its packed weights. */
#include "operands.h"

/* Makes the constant inputs part of the graph, so that they can be packed now. */
static void embed_constants(const Args *args, snug_graph *graph, snug_options options) {
    options.plan_only = true;
    const snug_program *program = compile_graph(args->pool, graph, &options);
    const void **values = constant_values(args, graph, program);
    snug_error error;
    for (size_t i = 0; i < snug_input_count(program); i++) {
        const snug_tensor *port = snug_input(program, i);
        if (port->constant) check(args->pool, snug_graph_add_tensor(graph, port, values[i], &error), &error);
    }
}

static void run(const Args *args) {
    const char *path = flag(args, "output");
    if (!path) usage_error(args, "-o FILE.snug is missing");
    snug_options options = compile_options(args);
    snug_graph *graph = load_graph(args->pool, args);
    embed_constants(args, graph, options);
    snug_error error;
    check(args->pool, snug_save(graph, &options, path, &error), &error);
}

static const Flag flags[] = {
    {"output", "FILE.snug", "where to save the program", 'o'},
    {NULL},
};

const Command compile_command = {
    .name = "compile",
    .operands = "GRAPH",
    .summary = "Saves the compiled program with its packed weights.",
    .example = "snug compile resnet50.onnx --arena-limit 2MiB -o resnet50.snug",
    .min_operands = 1,
    .max_operands = 1,
    .flags = {flags, graph_flags, compile_flags},
    .run = run,
};
