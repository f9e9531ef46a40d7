/* A reduction, pool, matmul or convolution as index arithmetic:
 *
 *     out[batch, row, column] = the fold over depth of a[batch, row, depth] * b[batch, column, depth]
 *
 * Each of the four indices is a number in a mixed radix. Its digits move through the operands and the result, and
 * through the positions in a's image, which tell whether a term is in the padding. */
#pragma once

#include "backend/cuda/script.h"

typedef enum { LEFT, RIGHT } Side;

typedef struct {
    int64_t extent, strides[2]; /* by Side */
    int out_axis;
    int64_t out_step;
    int position_axis;
    int64_t position_step;
} Digit;

/* The fastest comes first, and none has extent 1. */
typedef struct {
    Digit digits[MAX_RANK + MAX_SPATIAL];
    int count;
} Walk;

typedef struct {
    Walk batch, rows, columns, depth;
    /* Where all digits are 0. */
    int64_t offsets[2], position[MAX_SPATIAL];
    Shape out;
    int64_t limits[MAX_SPATIAL]; /* of the positions; 0 if none can be outside */
    int fill;
    bool counts_padding; /* as terms of `fill`; otherwise they are left out */
} Contraction;

typedef struct {
    Contraction *parts; /* they fill disjoint parts of the result */
    int count;
} Contractions;

void add_digit(Walk *walk, Digit digit);
int64_t walk_count(const Walk *walk);

/* A digit for each axis of the result but one, which may be -1, in the order of its strides. */
Walk walk_result(const Operand *out, int skipped);

/* Of the script's step, on the operands of `work`. Only a strided data gradient has more than one part. Where a fold
 * looks for a maximum, the right operand's offset is its position. */
Contractions contractions_of(const Script *script, const Work *work);

/* Whether each `count` indices of one of c's walks, from a multiple of that, are evenly spaced in an operand, and all
 * in the padding or none. */
bool has_runs(const Walk *walk, Side side, int count);

/* Whether those runs are also one aligned access. */
bool has_packed_runs(const Contraction *c, const Walk *walk, const Operand *x, Side side, int count);

static inline int64_t first_stride(const Walk *walk, Side side) {
    return walk->count ? walk->digits->strides[side] : 0;
}
