/* Runs a sketch against the unoptimised reference. Ports and the arena are poisoned and border on unreadable pages,
 * and inputs are read-only. Whatever goes wrong fails through the pool. */
#pragma once

#include "../dice.h"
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

/* Gaps in the port's layout must hold the poison on both sides. */
void check_output(const Trial *trial, const snug_tensor *port, const void *found, const void *expected);

/* Any variant of any solver, but mostly those of convolutions, where the choice is widest. */
const char *random_solver(Pool *pool, Dice *dice);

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

/* With the tensors on the host and then on the GPU, which must give the same bits; and again with a forced solver. */
void run_gpu_trials(const Trial *trial);
