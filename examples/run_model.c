/* Runs a model file on zeros, within a limit on its arena if one is given. This is C, and C++ too:
 *
 *     cc run_model.c $(pkg-config --cflags --libs snug) && ./a.out model.onnx 3MiB
 */
#include <stdio.h>
#include <stdlib.h>

#include <snug.h>

static snug_status run_on_zeros(snug_program *program, snug_error *error) {
    size_t n_inputs = snug_input_count(program), n_ports = n_inputs + snug_output_count(program);
    void **buffers = (void **)calloc(n_ports, sizeof *buffers);
    if (!buffers) abort();
    for (size_t i = 0; i < n_ports; i++) {
        const snug_tensor *port = i < n_inputs ? snug_input(program, i) : snug_output(program, i - n_inputs);
        buffers[i] = calloc(1, snug_tensor_bytes(port));
        if (i >= n_inputs) printf("output %s: %zu bytes\n", port->name, snug_tensor_bytes(port));
    }
    const void *const *inputs = (const void *const *)buffers;
    snug_status status = snug_bind(program, inputs, error);
    if (status == SNUG_OK) status = snug_execute(program, inputs, buffers + n_inputs, NULL, error);
    for (size_t i = 0; i < n_ports; i++) free(buffers[i]);
    free(buffers);
    return status;
}

int main(int argc, char **argv) {
    if (argc != 2 && argc != 3) {
        fprintf(stderr, "usage: %s GRAPH [ARENA_LIMIT]\n", argv[0]);
        return 2;
    }
    snug_error error;
    snug_graph *graph = NULL;
    snug_program *program = NULL;
    static snug_options options; /* all zeros are the defaults */
    snug_status status = argc == 3 ? snug_parse_size(argv[2], &options.arena_limit, &error) : SNUG_OK;
    if (status == SNUG_OK) status = snug_graph_load(argv[1], &graph, &error);
    if (status == SNUG_OK) status = snug_compile(graph, &options, &program, &error);
    snug_graph_free(graph);
    if (status == SNUG_OK) status = run_on_zeros(program, &error);
    if (status == SNUG_OK)
        printf("ran in an arena of %zu bytes\n", snug_arena_bytes(program));
    else
        fprintf(stderr, "%s\n", error.message);
    snug_program_free(program);
    return status != SNUG_OK;
}
