/* What CUDA solvers build their scripts from. */
#pragma once

#include "backend/cuda/source.h"

/* ---- map.c ---- */

void add_map(Script *script, Work work); /* with no core inputs */
void add_copy(Script *script, const Operand *to, const Operand *from);

/* x itself if it is stored so, or else such a copy in the scratch. */
Operand in_order(Script *script, const Operand *x, Shape order);

/* The work's epilogue as a map, which reads the result of the primitive from memory. */
Work epilogue_on(Script *script, const Work *work, const Operand *result);

/* ---- fold.c ---- */

/* A copy in the scratch, whose fastest axis goes on with zeros to `extent`. */
Operand with_padded_rows(Script *script, const Operand *x, Shape order, int64_t extent);

/* A sum in `splits` parts is stored in slabs, which are then added in order; or, by the caller's leave, it is added up
 * atomically. The first returns the work that computes the parts, and the second finishes the step's own. */
Work begin_split(Script *script, const Work *work, Fold fold, int64_t splits);
void end_split(Script *script, const Work *work, const Work *parts, Fold fold, int64_t splits);

double slab_seconds(const Device *device, const Work *work, int64_t splits);

/* ---- tensor_cores.c ---- */

/* An order of a convolution's weights with the taps in the middle. */
Shape filter_order(const Node *conv, bool outputs_first);

static inline bool has_weights(const Node *node) {
    return node->prim == PRIM_MATMUL || (node->prim == PRIM_CONV && node->conv.direction != CONV_BACKWARD_WEIGHTS);
}

static inline Shape by_columns(int rank) {
    Shape order = identity_order(rank);
    SWAP(order.dim[rank - 2], order.dim[rank - 1]);
    return order;
}

/* ---- Teams: see kernels/team.cuh ---- */

enum { USUAL_THREADS = 256, WARP = 32 };

/* The threads that keep a GPU's memory busy. */
static inline int64_t enough_threads(const Device *device) { return 1024 * (int64_t)device->processors; }

static inline int power_of_two_below(int64_t x) { return 1 << (63 - __builtin_clzll(clamp64(x, 1, 1 << 30))); }

static inline Grid say_teams(Kernel *k, int64_t teams, int lanes, bool adjacent) {
    int threads = (int)max64(lanes, USUAL_THREADS);
    say(k, "constexpr int LANES = %d, ADJACENT = %d;", lanes, adjacent);
    return (Grid){ceil_div(teams, threads / lanes), 1, threads};
}
