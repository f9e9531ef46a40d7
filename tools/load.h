/* From a command line to a program. */
#pragma once

#include "api/program.h"
#include "formats/npy.h"
#include "options.h"

/* Runs once. On a GPU, the time is that of a replay with the tensors already there. */
double time_run(Pool *pool, const snug_program *program, const void *const *inputs, void *const *outputs, void *arena);

/* Prints the first of the library's warnings that is not NULL. `context` is not read. */
void warn_once(void *context, const char *warning);

typedef struct {
    const char *name;
    Array array;
} GivenInput;

typedef struct {
    GivenInput *inputs;
    int count;
} GivenInputs;

GivenInputs given_inputs(const Args *args); /* of each --input */

/* The graph that is the first operand, with the shapes that --shape and --input fix. It is freed with the pool. */
snug_graph *load_graph(Pool *pool, const Args *args);

snug_program *compile_graph(Pool *pool, const snug_graph *graph, const snug_options *options); /* likewise */
