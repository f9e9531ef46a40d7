/* Runs a block of a plan. */
#pragma once

#include "graph/plan.h"

typedef struct {
    const Plan *plan;
    const void *const *inputs;
    void *const *outputs;
    char *const *persistent; /* the address of each such buffer, by its index */
    char *arena;
    double *seconds; /* if not NULL, each step's time, waiting included, is added here, by node id */
    void (*after_phase)(void *context, const Phase *phase); /* on one thread, while others may still be in it */
    void *context;
    bool flushes; /* subnormals to zero */
} Execution;

/* Allocates nothing. Returns a step that met an index out of range, or NULL. */
const Node *execute_block(const Execution *execution, const Block *block);
