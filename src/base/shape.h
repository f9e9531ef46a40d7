/* Shapes, boxes within them, and strided memory. */
#pragma once

#include "base/dtype.h"
#include "base/pool.h"

enum { MAX_RANK = SNUG_MAX_RANK };

/* A number per axis: extents, but also strides, permutations and indices. */
typedef struct {
    int rank;
    int64_t dim[MAX_RANK];
} Shape;

#define SHAPE(...) ((Shape){COUNT(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})

Shape shape_from(int rank, const int64_t *numbers);
bool same_shape(const Shape *a, const Shape *b);
Shape dense_strides(const Shape *shape);
Shape permuted(const Shape *shape, const Shape *order); /* axis i is shape's axis order[i] */
Shape identity_order(int rank);
Shape inverse_order(const Shape *order);
const char *shape_text(Pool *pool, const Shape *shape); /* "1x3x224x224", or "scalar" */

static inline int64_t volume(const Shape *shape) {
    int64_t product = 1;
    for (int axis = 0; axis < shape->rank; axis++) product *= shape->dim[axis];
    return product;
}

/* Axes of extent 1 may have any stride. */
bool is_dense(const Shape *shape, const Shape *strides);

/* The axes from the largest stride to the smallest; those of extent 1 stay where they are. */
Shape storage_order(const Shape *shape, const Shape *strides);

/* The elements from the lowest address to the highest, gaps included. */
int64_t span_of(const Shape *shape, const Shape *strides);

/* Finds strides that show the same elements, in row-major order, in shape `to`. There may be none. */
bool restride(const Shape *from, const Shape *strides, const Shape *to, Shape *result);

typedef struct {
    int64_t lo, hi; /* half-open */
} Span;

#define NO_SPAN ((Span){INT64_MAX, INT64_MIN})

static inline int64_t length(Span span) { return span.hi - span.lo; }
static inline Span hull(Span a, Span b) { return (Span){min64(a.lo, b.lo), max64(a.hi, b.hi)}; }
static inline bool contains(Span outer, Span inner) {
    return inner.lo >= inner.hi || (outer.lo <= inner.lo && inner.hi <= outer.hi);
}

typedef struct {
    int rank;
    Span axis[MAX_RANK];
} Box;

static inline Box whole_box(const Shape *shape) {
    Box box = {.rank = shape->rank};
    for (int axis = 0; axis < shape->rank; axis++) box.axis[axis].hi = shape->dim[axis];
    return box;
}

static inline Shape box_start(const Box *box) {
    Shape index = {.rank = box->rank};
    for (int axis = 0; axis < box->rank; axis++) index.dim[axis] = box->axis[axis].lo;
    return index;
}

static inline int64_t box_volume(const Box *box) {
    int64_t product = 1;
    for (int axis = 0; axis < box->rank; axis++) product *= max64(length(box->axis[axis]), 0);
    return product;
}

/* Steps `index` through the box in row-major order, over its first index->rank axes. False after the last. */
static inline bool next_index(const Box *box, Shape *index) {
    for (int axis = index->rank - 1; axis >= 0; axis--) {
        if (++index->dim[axis] < box->axis[axis].hi) return true;
        index->dim[axis] = box->axis[axis].lo;
    }
    return false;
}

/* Element [i][j]... is number `offset + i * strides[0] + j * strides[1] + ...` of `data`. A sliding window holds only
 * some rows of its tensor, so `offset` may be negative. */
typedef struct {
    void *data;
    int64_t offset;
    const int64_t *strides;
    Dtype dtype;
} Tensor;

static inline int64_t offset_at(const Tensor *t, const Shape *index) {
    int64_t offset = t->offset;
    for (int axis = 0; axis < index->rank; axis++) offset += index->dim[axis] * t->strides[axis];
    return offset;
}
