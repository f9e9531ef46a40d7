/* Builds a residual block, y = relu(conv(x, w) + x), binds its weights, and runs it in an arena of the caller's. */
#include <stdio.h>
#include <stdlib.h>

#include <snug.h>

enum { SIDE = 8, CHANNELS = 16, ELEMENTS = SIDE * SIDE * CHANNELS, WEIGHTS = 3 * 3 * CHANNELS * CHANNELS };

static snug_error error;

static void check(snug_status status) {
    if (status == SNUG_OK) return;
    fprintf(stderr, "%s\n", error.message);
    exit(EXIT_FAILURE);
}

static snug_graph *residual_block(void) {
    const snug_tensor x = {.name = "x", .dtype = SNUG_F32, .rank = 4, .shape = {1, SIDE, SIDE, CHANNELS}};
    const snug_tensor w = {
        .name = "w", .dtype = SNUG_F32, .rank = 4, .shape = {3, 3, CHANNELS, CHANNELS}, .constant = true};
    const int64_t ones[] = {1, 1};
    const snug_attr window[] = {
        {"strides", SNUG_ATTR_INTS, 2, ones},
        {"dilations", SNUG_ATTR_INTS, 2, ones},
        {"pads_begin", SNUG_ATTR_INTS, 2, ones},
        {"pads_end", SNUG_ATTR_INTS, 2, ones},
    };
    const snug_op ops[] = {
        {"Convolution", "conv", (const char *[]){"x", "w"}, (const char *[]){"t"}, window, 2, 1, 4},
        {"Add", "shortcut", (const char *[]){"t", "x"}, (const char *[]){"sum"}, NULL, 2, 1, 0},
        {"ReLU", "relu", (const char *[]){"sum"}, (const char *[]){"y"}, NULL, 1, 1, 0},
    };
    snug_graph *graph;
    check(snug_graph_create(&graph, &error));
    check(snug_graph_add_tensor(graph, &x, NULL, &error));
    check(snug_graph_add_tensor(graph, &w, NULL, &error));
    for (size_t i = 0; i < sizeof ops / sizeof *ops; i++) check(snug_graph_add_op(graph, &ops[i], &error));
    return graph;
}

int main(void) {
    snug_graph *graph = residual_block();
    snug_program *program;
    check(snug_compile(graph, &(snug_options){.caller_arena = true}, &program, &error));
    snug_graph_free(graph);
    printf("%zu bytes of arena, %zu persistent\n", snug_arena_bytes(program), snug_persistent_bytes(program));

    static float x[ELEMENTS], w[WEIGHTS], y[ELEMENTS];
    for (int i = 0; i < ELEMENTS; i++) x[i] = 1;
    for (int i = 0; i < WEIGHTS; i++) w[i] = 1.0F / CHANNELS;
    const void *inputs[] = {x, w}; /* ports are in the order in which their tensors were first mentioned */
    void *outputs[] = {y};
    check(snug_bind(program, inputs, &error));

    void *arena;
    if (posix_memalign(&arena, SNUG_ALIGNMENT, snug_arena_bytes(program))) return EXIT_FAILURE;
    check(snug_execute(program, inputs, outputs, arena, &error));
    printf("corner %g, edge %g, inside %g\n", y[0], y[CHANNELS], y[(SIDE + 1) * CHANNELS]);

    free(arena);
    snug_program_free(program);
    return EXIT_SUCCESS;
}
