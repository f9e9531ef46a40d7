/* Gives every step a solver. */
#pragma once

#include "backend/solver.h"
#include "backend/tuning_db.h"

enum { THRIFTIEST = 5 };

typedef struct {
    const Cpu *cpu;
    const char *forced; /* "name" or "name:variant", or NULL */
    bool exact;
    bool recomputes; /* cheap values, to meet a limit */
    /* Where memory is limited: how dear weights and scratch are, from 0 to THRIFTIEST, and the scratch of some choices.
     */
    int weight_thrift, scratch_thrift;
    const uint8_t *thrifts;
    int n_thrifts;
    const Gpu *gpu;             /* or NULL; the CPU still computes the constants */
    const TuningDb *tuning;     /* or NULL */
    const char *tuning_machine; /* as its keys describe `cpu` */
    Choices repeated;           /* that are made again, in place of `forced` */
    /* choose_solvers() fills these in. */
    const int *layers_after; /* by node id */
    double weight_bandwidth;
} Preferences;

/* Untuned, the choice does not depend on the thread count, so neither do a program's bits. */
void choose_solvers(Graph *g, const Preferences *preferences);

/* Every variant of every solver of a device: for (Candidate c = {.on_gpu = ...}; next_candidate(&c);) */
typedef struct {
    const Solver *solver;
    int variant, solvers_seen;
    bool on_gpu;
} Candidate;

bool next_candidate(Candidate *candidate);
bool is_named(Candidate candidate, const char *name); /* by "name" or "name:variant" */
bool is_offer_of(const Offer *offer, Candidate candidate);
void check_solver_name(Pool *pool, const char *name, bool on_gpu);

/* Whether such steps have solvers that are worth timing against each other. */
static inline bool is_tunable(Prim prim, bool on_gpu) { return prim == PRIM_CONV || (on_gpu && prim == PRIM_MATMUL); }

/* Returns why the candidate declines the step, or else NULL with its proposal. `to_beat` is as in a Problem. */
const char *ask_solver(Pool *pool, const Node *node, const Preferences *preferences, Candidate candidate,
                       double to_beat, Proposal *proposal);
