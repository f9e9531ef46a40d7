/* Ways to walk a box, whose last axis is columns and whose other axes together are rows. */
#pragma once

#include "backend/solver.h"

/* Cuts a box into blocks of all its columns and at most `rows` rows, in row-major order and of even size. */
typedef struct {
    Box block;
    const Box *box;
    int axis;
    int64_t step;
} Blocks;

Blocks first_block(const Box *box, int64_t rows);
bool next_block(Blocks *blocks);

/* Takes `axis` out of `rest`, with the axes before it for as long as they continue it evenly in all the tensors, by
 * leaving them length 1. Returns the length of the line that they form, which is in row-major order. */
int64_t take_line(Box *rest, int axis, const Tensor *tensors, int count);

/* The last axis that is longer than 1, or else the first. */
static inline int innermost_long_axis(const Box *box) {
    int axis = box->rank - 1;
    while (axis > 0 && length(box->axis[axis]) == 1) axis--;
    return axis;
}

/* The rows of a box, in order, as runs that are evenly spaced in each of some tensors. */
typedef struct {
    Box rest;
    Shape at; /* the first element of the run */
    int axis; /* whose strides step along it */
    int64_t rows;
} Runs;

Runs first_run(const Box *box, const Tensor *tensors, int count);

/* The same in any order: along another axis, if the innermost one is much shorter. */
Runs first_long_run(const Box *box, const Tensor *tensors, int count);

/* After the last, goes back to the first and returns false. The column in `at` is the caller's to change. */
static inline bool next_run(Runs *runs) {
    runs->at.dim[runs->at.rank - 1] = runs->rest.axis[runs->at.rank - 1].lo;
    return next_index(&runs->rest, &runs->at);
}

/* A run of a tensor whose rows are dense. */
static inline Matrix rows_in(const Tensor *t, const Runs *runs) {
    return (Matrix){element_at(t, &runs->at), t->strides[runs->axis], 1, t->dtype};
}

/* Lays a box out densely from `room` on, with rows `pitch` apart, and returns it indexed like the whole. */
Tensor lay_out_box(const Box *box, void *room, Dtype dtype, int64_t pitch, int64_t *strides);

enum { BATCH, DEPTH, HEIGHT, WIDTH, CHANNEL, IMAGE_RANK };

/* A job on channels-last images, seen with all three spatial axes. Weights are left as they are. */
typedef struct {
    Job job;
    Box box;
    Tensor tensors[MAX_OPERANDS + 1];
    int64_t strides[MAX_OPERANDS + 1][IMAGE_RANK];
} ImageJob;

void lift_job(const Job *job, ImageJob *lifted);
Box lifted_box(const Box *box);
Shape lifted_shape(const Shape *shape);
Shape lifted_strides(const int64_t *strides, int rank);
void lift_taps(const Taps *taps, int rank, Taps lifted[IMAGE_RANK]); /* indexed by DEPTH, HEIGHT and WIDTH */
