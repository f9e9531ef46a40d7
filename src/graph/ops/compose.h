/* Small compositions of primitives that several families of ops share. */
#pragma once

#include "graph/ops/op.h"

static inline int rank_of(const Node *x) { return x->shape.rank; }
static inline int64_t extent_of(const Node *x, int axis) { return x->shape.dim[axis]; }
static inline const char *type_of(const Node *x) { return dtypes[x->dtype].name; }

/* ---- Axes and shapes ---- */

int wrap_axis(Pool *pool, int64_t axis, int rank); /* a negative one counts from the end */
uint32_t axis_mask(Pool *pool, Ints axes, int rank);
static inline uint32_t axis_range(int from, int to) { return (1U << to) - (1U << from); }

/* The listed axes, made positive, or all of them if the list is empty. */
Shape listed_axes(Pool *pool, Ints axes, int rank);

Shape to_shape(Pool *pool, Ints ints);
void append_axis(Pool *pool, Shape *shape, int64_t extent);
int64_t extent_product(const Node *x, int from, int to);

/* x with its axes from `from` up to `to` replaced by `extents`: this splits, merges, adds and drops axes. */
Value regroup(Graph *g, Value x, int from, int to, Shape extents);
Value merge_axes(Graph *g, Value x, int from, int to);
static inline Value to_scalar(Graph *g, Value x) { return reshape(g, x, (Shape){0}); }
Value flatten(Graph *g, Value x);
Value as_matrices(Graph *g, Value x, int rows_from, int columns_from); /* merges the axes of each */
Value drop_axes(Graph *g, Value x, uint32_t axes);                     /* they have extent 1 */
Value swap_last_axes(Graph *g, Value x);
Value reverse(Graph *g, Value x, int axis);

/* Repeats each axis `counts` times: "ab" becomes "abab" or "aabb". */
typedef enum { REPEAT_WHOLE, REPEAT_EACH } Repeat;
Value repeat(Graph *g, Value x, const Shape *counts, Repeat how);

/* A list, or a single value, shaped to broadcast along `axis` of `like`. */
Value along(Graph *g, Value list, const Node *like, int axis);

/* 1 in ONNX and for NCX data, otherwise the last. */
int channel_axis(Graph *g, const Call *call, const Node *x);
Value to_channels_last(Graph *g, const Call *call, Value x);
Value from_channels_last(Graph *g, const Call *call, Value x);
Value per_channel(Graph *g, const Call *call, Value list, const Node *x); /* shaped to broadcast against x */

#define DATA_FORMAT ATTR("data_format", ONE_OF("NXC|NCX"))

void check_broadcasts_to(Graph *g, Value x, const Node *like);
void require_rank(Graph *g, const Node *x, int rank, const char *what);
void require_shape(Graph *g, const Node *x, Shape shape, const char *what);

/* ---- Values ---- */

Value literal(Graph *g, const ModelTensor *t); /* a constant of the model, whose data is not copied */
Value int_list(Graph *g, Ints ints);           /* s64; both are copied */
Value float_list(Graph *g, Floats floats);
Value filled(Graph *g, Dtype dtype, Shape shape, double value);

/* The coordinates of `axis`, with the rank of `like` and extent 1 on its other axes. */
Value coordinates(Graph *g, Dtype dtype, const Node *like, int axis);

/* x with `before` and `after` elements of the scalar `fill` around it on `axis`. Negative counts cut. */
Value pad_axis(Graph *g, Value x, int axis, int64_t before, int64_t after, Value fill);

/* Has the rank of `like`, and extent 1 but on `axis`. */
Shape list_shape(const Node *like, int axis, int64_t count);

/* The slices of x that a list of indices picks along `axis`. */
static inline Value take(Graph *g, Value x, Value list, int axis) {
    return gather(g, x, reshape(g, list, list_shape(x, axis, volume(&list->shape))), axis);
}

/* ---- Arithmetic ---- */

static inline Value with_scalar(Graph *g, Opcode op, Value x, double y) {
    return binary(g, op, x, scalar_beside(g, x, y));
}
static inline Value plus(Graph *g, Value x, double y) { return y == 0 ? x : with_scalar(g, OP_ADD, x, y); }
static inline Value times(Graph *g, Value x, double y) { return y == 1 ? x : with_scalar(g, OP_MUL, x, y); }
static inline Value below(Graph *g, Value x, double y) { return with_scalar(g, OP_LESS, x, y); }
static inline Value above(Graph *g, Value x, double y) { return less(g, scalar_like(g, x, y), x); }
static inline Value equals(Graph *g, Value x, double y) { return with_scalar(g, OP_EQUAL, x, y); }
static inline Value both(Graph *g, Value a, Value b) { return binary(g, OP_AND, a, b); }
static inline Value negate(Graph *g, Value x) { return unary(g, OP_NEG, x); }
static inline Value square(Graph *g, Value x) { return mul(g, x, x); }
static inline Value one_minus(Graph *g, Value x) { return sub(g, scalar_like(g, x, 1), x); }
static inline Value reciprocal(Graph *g, Value x) { return divide(g, scalar_like(g, x, 1), x); }
static inline Value add_optional(Graph *g, Value x, Value y) { return y ? add(g, x, y) : x; }
static inline Value mul_optional(Graph *g, Value x, Value y) { return y ? mul(g, x, y) : x; }

/* x where the condition holds, and `otherwise` elsewhere. */
static inline Value keep_if(Graph *g, Value condition, Value x, double otherwise) {
    return where(g, condition, x, scalar_like(g, x, otherwise));
}

Value clamp(Graph *g, Value x, double lo, double hi);
Value sign(Graph *g, Value x);
Value mean(Graph *g, Value x, uint32_t axes);
Value sum_to_shape(Graph *g, Value x, const Shape *shape); /* undoes a broadcast */
Value raise_to(Graph *g, Value x, double exponent);

/* ---- Expansions that other families build on ---- */

/* The first of the inputs that an If passes on. Only its condition needs to have a value. */
int taken_branch(Graph *g, const Call *call);

Value numpy_matmul(Graph *g, Value a, Value b);

/* The convolution that a call's attributes describe, without bias, in the call's own layout. */
Value convolve_forward(Graph *g, const Call *call, Value x, Value w);

/* Zero points in `dtype`, or NULL if there are none or they are known to be zeros. */
Value unless_zeros(Graph *g, Value zero, Dtype dtype);

/* Quantises values that are already divided by their scale. `zero` may be NULL. */
Value to_levels(Graph *g, const Call *call, Value steps, Value zero, Dtype dtype);
