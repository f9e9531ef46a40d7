/* snug dump: the plan, or the graph on its way there. */
#include <strings.h>

#include "operands.h"

static const char *const formats[] = {"text", "json", "csv", "dot", "html"};

static const char *chosen_format(const Args *args) {
    const char *path = flag(args, "output"), *suffix = path && !flag(args, "format") ? strrchr(path, '.') : NULL;
    for (int i = 0; suffix && i < COUNT(formats); i++)
        if (!strcasecmp(suffix + 1, formats[i])) return formats[i];
    return formats[choice_flag(args, "format")];
}

static void check_usage(const Args *args, const char *format) {
    bool after = flag(args, "after"), why = flag(args, "why"), profile = flag(args, "profile");
    if (after + why + profile > 1) usage_error(args, "--after, --why and --profile exclude each other");
    if (why && strcmp(format, "text") != 0) usage_error(args, "--why answers only as text");
    if (after && (!strcmp(format, "csv") || !strcmp(format, "html")))
        usage_error(args, "--after shows a graph, which is text, json or dot");
    if (profile && (!strcmp(format, "csv") || !strcmp(format, "dot")))
        usage_error(args, "--profile adds times to text, json or html");
}

static char *plan_text(const Args *args, const snug_graph *graph, snug_options options, const char *format) {
    Pool *pool = args->pool;
    snug_error error;
    options.plan_only = !flag(args, "profile");
    snug_program *program = compile_graph(pool, graph, &options);
    snug_dump_options wanted = {format, basename(args->operands[0]), flag(args, "why"), graph};
    if (!options.plan_only) {
        const void **inputs = input_values(args, pool, graph, program);
        check(pool, snug_bind(program, inputs, &error), &error);
        wanted.inputs = inputs;
        wanted.outputs = output_buffers(pool, program);
    }
    char *text;
    check(pool, snug_dump(program, &wanted, &text, &error), &error);
    return text;
}

static void free_text(void *text) { snug_text_free(text); }

static void run(const Args *args) {
    Pool *pool = args->pool;
    const char *format = chosen_format(args), *after = flag(args, "after"), *path = flag(args, "output");
    check_usage(args, format);
    snug_options options = compile_options(args);
    const snug_graph *graph = load_graph(pool, args);
    snug_error error;
    char *text;
    if (after)
        check(pool, snug_dump_graph(graph, &options, after, format, &text, &error), &error);
    else
        text = plan_text(args, graph, options, format);
    pool_defer(pool, free_text, text);
    if (path)
        replace_file(pool, path, text, strlen(text));
    else
        fputs(text, stdout);
}

static const Flag flags[] = {
    {"format", "text|json|csv|dot|html", "by default, as the output file's name ends, or text"},
    {"output", "FILE", "write here, not to standard output", 'o'},
    {"why", "TENSOR", "say where a tensor lives, what it aliases, and why it is or is not in place"},
    {"after", "PASS", "show the graph after a pass, such as expand, layout, fuse or solvers"},
    {"profile", NULL, "run for a second, and add each step's time"},
    {NULL},
};

const Command dump_command = {
    .name = "dump",
    .operands = "GRAPH",
    .summary = "Shows the plan: where the memory goes, and what each step does.",
    .example = "snug dump resnet50.onnx --arena-limit 2MiB -o plan.html",
    .min_operands = 1,
    .max_operands = 1,
    .flags = {flags, graph_flags, compile_flags},
    .run = run,
};
