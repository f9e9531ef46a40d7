/* The passes, in the order in which the pipeline runs them. */
#pragma once

#include "graph/plan.h"

/* Makes products of dequantised or centred bytes multiply the bytes themselves. */
void multiply_integers(Graph *g);

/* Makes matmuls read 16-bit, 8-bit and 4-bit weights without widening them first. */
void keep_weights_narrow(Graph *g);

/* Replaces small constant results by their values. Large ones are left to the constant block. */
void fold_constants(Graph *g);

/* Finds layer norms, RMS norms, guarded softmaxes and, for a CPU, gradients of norms that are spelled out in
 * primitives. */
void find_norms(Graph *g);

/* Moves transposes towards the outputs, where they meet and cancel, so that activations stay channels-last. */
void propagate_layouts(Graph *g);

/* Gathers the scales and shifts before a rounding to bytes into one of each. */
void requantize(Graph *g);

/* Algebra: drops what changes nothing, finds activations, and folds scales and shifts into weights. */
void simplify(Graph *g);

/* Halves the sums that are so long that their rounding errors would add up. */
void split_long_sums(Graph *g);

/* Lets a sum down columns centre, cap and scale one factor of its terms. */
void absorb_deviations(Graph *g);

/* Does for convolutions what keep_weights_narrow() does for matmuls. */
void keep_filters_narrow(Graph *g);

/* Lets folds and products read narrow floats as they are, which a GPU widens in its registers. */
void read_narrow_floats(Graph *g);

/* Joins maps with each other, and makes them epilogues of the steps that feed them. */
void fuse(Graph *g);

/* Joins a product, its softmax and the product with that into one step. */
void fuse_attention(Graph *g);

/* Lets reductions multiply or widen their own terms, and pools and norms read narrow floats. */
void absorb_maps(Graph *g);

/* Copies the slices of a constant that leave some of it unread, so that the rest is not kept. */
void trim_constants(Graph *g);

/* Computes maps again for their late readers, which costs time and may lower the peak. False if it changed nothing. */
bool recompute_maps(Graph *g);

/* Adds the copies without which values could not live where they must. Afterwards every view has true strides, each
 * part of a concatenation can be computed in place, and each output port has a value of its own that can be computed
 * in the caller's buffer. */
void insert_copies(Graph *g);

/* Solvers are chosen here. That adds only packs, and copies that a solver reads in place of its operand. */

/* Copies the literals and constant inputs that runs read as they are, so that only the constant block borrows any. */
void own_constants(Graph *g);

typedef struct {
    snug_planner planner;
    int64_t arena_limit; /* 0 for none, or SNUG_SMALLEST */
    int64_t memory_limit;
    bool no_chains;
    Machine machine;
} PlanOptions;

/* Returns the fastest plan within the limit or, if there is none, the smallest. Reorders the graph and sets the strides
 * of values that live inside others; so a graph is planned once. */
Plan *plan_memory(Graph *g, const PlanOptions *options);

/* Moves temporaries within the arena, so that threads keep to their bytes. It is slow, so only the final plan gets it.
 */
void settle_arena(Pool *pool, Plan *plan);

/* The largest arena that the limits leave room for beside the plan's persistent bytes. */
int64_t arena_allowance(const PlanOptions *options, const Plan *plan);

/* Replays the plan and fails unless every read finds the value it expects, whatever the order of the lanes. */
void verify_plan(Pool *pool, const Plan *plan);

/* For comparison: the arena of a planned graph with the same solvers and order, if each step ran over whole tensors and
 * they were placed by `planner`. */
int64_t whole_tensor_arena(Pool *parent, const Plan *plan, snug_planner planner);
