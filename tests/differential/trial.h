/* Runs a sketch against the unoptimised reference. Ports and the arena are poisoned and border on unreadable pages,
 * and inputs are read-only. Whatever goes wrong fails through the pool. */
#pragma once

#include "sketch.h"

typedef struct {
    Pool *pool;
    const json_t *graph;
    uint64_t seed;
    Model *model;
    const void **inputs; /* by port */
    void **expected;     /* by output */
} Trial;

/* The seed picks the values, which constants come with the graph and which are bound, and the guarded ends.
 * Some seeds put a NaN or an infinity into the first input. */
Trial start_trial(Pool *pool, const json_t *graph, uint64_t seed);

typedef struct {
    snug_program *program; /* freed with the pool */
    void **outputs;
} Outcome;

/* Runs twice: the second time with each in-place pair in one buffer, the lanes one by one from the last, and dead bytes
 * poisoned before each stage. */
Outcome run_trial(const Trial *trial, snug_options options);

/* Also runs with another planner and thread count, which must give the same bits, with a forced solver, and under
 * limits, which must be met. The seed picks them all, and the instruction set. */
void run_trials(const Trial *trial);
