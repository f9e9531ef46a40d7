/* The buffers that a program is run on. */
#pragma once

#include "load.h"

/* A value per input port: from --input, or else seeded, which stderr is told. Those of constants come from a pool of
 * their own, to be freed once they are bound. */
const void **input_values(const Args *args, Pool *constants, const snug_graph *graph, const snug_program *program);

/* The same, but it seeds only the constants. */
const void **constant_values(const Args *args, const snug_graph *graph, const snug_program *program);

void **output_buffers(Pool *pool, const snug_program *program);
