/* The left operand of a byte GEMM: where each row of a block of the result, and each tap, finds its unsigned bytes. */
#pragma once

#include "backend/solvers/byte_panels.h"

typedef enum {
    IN_PLACE,
    PADDED,   /* a copy of the pixels that the block reads, with their padding */
    PLANAR,   /* the same of a channels-first input, as a plane of quads for each four channels */
    UNFOLDED, /* a copy of the taps of each row, for windows that are too sparse for the others */
} Staging;

typedef struct {
    ByteProduct product;
    Staging staging;
    int64_t joined_taps; /* that lie end to end, and so are one run of quads */
    int64_t block_rows;
} ByteRows;

static inline int64_t quads_per_run(const ByteRows *s) {
    return ceil_div(s->joined_taps * s->product.geometry.panels.depth, QUAD);
}

/* A class without taps gets one, whose weights are zeros. */
static inline int64_t quads_of(const ByteRows *s, const PixelClass *class) {
    return max64(class->n_taps / s->joined_taps, 1) * quads_per_run(s);
}

/* Sets all but the product, whose geometry it needs. */
void plan_byte_rows(const Node *node, ByteRows *s);

typedef struct {
    uint8_t *bytes;
    int64_t *row_offsets, *tap_offsets;
} Stash;

/* For the first and largest block of a box. A convolution's boxes are lifted. */
Stash take_stash(const Node *node, const ByteRows *s, const Box *block, Workspace *workspace);

/* Returns a GEMM with only its left operand set, for a block whose columns lie in `group`. */
ByteGemm stage_rows(const ByteRows *s, const Job *job, const Box *block, const PixelClass *class, int64_t group,
                    const Stash *stash);

double staging_cycles(const ByteRows *s); /* per row and group */
