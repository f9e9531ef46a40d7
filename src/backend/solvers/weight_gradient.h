/* What the solvers of a weight gradient share. The result is small and each element sums over every pixel, so a small
 * one is split along that sum ("split-K"): each slab of pixels gets a gradient of its own, and the slabs are added in
 * order. Their number follows from the shapes alone, so the bits do not depend on the threads. */
#pragma once

#include "backend/solvers/lookahead.h"
#include "backend/solvers/unfold.h"

/* One call of a method: dw's `filter`, within one group, is to be the sum over `pixels` of dy. All is lifted. */
typedef struct {
    Tensor x, dy, dw;
    Box filter, pixels;
    int64_t first_channel; /* of the group, in x */
    void *scratch;
} Summation;

typedef struct WeightGradient WeightGradient;

typedef struct {
    void (*sum)(const WeightGradient *s, const Summation *summation);
    Cost (*cost)(const WeightGradient *s, const Box *filter, const Box *pixels);
    Shape grain;       /* of the lifted filter */
    bool spans_groups; /* a summation may have the columns of many groups */
    const void *state;
} GradientMethod;

struct WeightGradient {
    Windows windows;
    Shape filter, pixels; /* of dw and of dy */
    int64_t group_columns;
    bool stages_x, stages_dy, is_integer;
    void (*multiply)(const Gemm *gemm); /* for the implicit GEMM, with panels of `width` */
    int64_t width;
    GradientMethod method;
    int slab_axis;
    int64_t slabs;
    int64_t piece_channels, piece_columns; /* summed in scratch at a time, for a result that is not row-major; or 0 */
    Epilogue epilogue;
};

static inline int64_t taps_in(const WeightGradient *s) {
    return s->filter.dim[FILTER_DEPTH] * s->filter.dim[FILTER_HEIGHT] * s->filter.dim[FILTER_WIDTH];
}

/* Returns why no method takes the node, or NULL. */
const char *describe_gradient(const Problem *problem, WeightGradient *s);

/* Makes the offer, once `method` is set. `s` must last. */
const char *offer_gradient(const Problem *problem, WeightGradient *s, Proposal *proposal);

/* The implicit GEMM, which takes any filter box; Winograd falls back on it. */
void sum_directly(const WeightGradient *s, const Summation *summation);
Cost direct_cost(const WeightGradient *s, const Box *filter, const Box *pixels);

/* Offers it with another multiplier, if not NULL, whose calls then have the same shapes whatever the box. */
const char *propose_gradient_by(void (*multiply)(const Gemm *gemm), int64_t width, const Problem *problem,
                                Proposal *proposal);

/* For the GEMMs of one block to fetch the operands of the `next`, which is a box of dy's pixels. If the walk `wraps` to
 * its first block, that of the next slab is fetched. */
Lookahead look_ahead(const WeightGradient *s, const Summation *summation, Box next, bool wraps, int64_t gemms);
