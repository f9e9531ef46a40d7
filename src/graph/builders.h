/* Builds primitives. Each builder checks its operands, infers the result's shape and type, and fails through the
 * graph's pool. Axes count from 0. Reductions, windows, norms, matmuls and convolutions widen narrow floats and give
 * f32; cast() the result to get another type. */
#pragma once

#include "graph/graph.h"

/* ---- Sources and ports ---- */

/* `tensor` has a type and a full shape. */
Value add_input(Graph *g, const snug_tensor *tensor);

/* Of `tensor`, only the name and the strides, if any, are read. */
void add_output(Graph *g, const snug_tensor *tensor, Value x);

Value constant(Graph *g, Dtype dtype, Shape shape, const void *data); /* `data` is not copied */
Value scalar(Graph *g, Dtype dtype, double x);                        /* of rank 0 */
Value integer(Graph *g, Dtype dtype, int64_t x);                      /* the same, exact above 2^53 */
Value scalar_beside(Graph *g, const Node *x, double y);               /* of x's type and rank */
Value iota(Graph *g, Dtype dtype, Shape shape, int axis);             /* each element is its coordinate on `axis` */

/* ---- Movement ---- */

Value transpose(Graph *g, Value x, Shape order); /* axis i is x's axis order[i] */
Value move_axis(Graph *g, Value x, int from, int to);
Value reshape(Graph *g, Value x, Shape shape);
Value slice(Graph *g, Value x, int axis, int64_t start, int64_t count, int64_t step); /* `step` may be negative */
Value broadcast(Graph *g, Value x, Shape shape);
Value concat(Graph *g, const Value *parts, int count, int axis);
Value copy(Graph *g, Value x);                        /* in dense memory of its own */
Value same_view(Graph *g, const Node *view, Value x); /* views x as `view` does its own input */

/* ---- Elementwise: operands have one type and broadcast as in NumPy ---- */

Shape broadcast_shapes(Graph *g, const Shape *a, const Shape *b);
Value cast(Graph *g, Value x, Dtype dtype);
Value unary(Graph *g, Opcode op, Value x);
Value binary(Graph *g, Opcode op, Value a, Value b);
Value where(Graph *g, Value condition, Value a, Value b);

static inline Value scalar_like(Graph *g, Value x, double value) { return scalar(g, x->dtype, value); }
static inline Value add(Graph *g, Value a, Value b) { return binary(g, OP_ADD, a, b); }
static inline Value sub(Graph *g, Value a, Value b) { return binary(g, OP_SUB, a, b); }
static inline Value mul(Graph *g, Value a, Value b) { return binary(g, OP_MUL, a, b); }
static inline Value divide(Graph *g, Value a, Value b) { return binary(g, OP_DIV, a, b); }
static inline Value less(Graph *g, Value a, Value b) { return binary(g, OP_LESS, a, b); }

/* ---- Folds ---- */

/* Bit i of `axes` folds axis i, which keeps extent 1. FOLD_ARGMAX gives the s64 row-major position, within the folded
 * axes, of the first maximum or NaN. Folding nothing gives the identity. */
Value reduce(Graph *g, Fold fold, Value x, uint32_t axes);

/* Pools x[N][spatial...][C] to the given spatial extents by FOLD_SUM, FOLD_MAX or FOLD_ARGMAX, skipping taps that fall
 * outside x. The last gives the s64 row-major spatial position in x of the first maximum or NaN; -1 for no taps. */
Value window(Graph *g, Fold fold, Value x, const Taps *taps, const int64_t *extents);

/* Normalises along the last axis, without scale or shift. */
Value norm(Graph *g, NormKind kind, Value x, float epsilon);
Value guarded_softmax(Graph *g, Value x, Guard guard);

Value cumsum(Graph *g, Value x, int axis);

/* The first `count` of the s64 positions that sort x along `axis` stably, from its FOLD_MIN or FOLD_MAX on, with NaN
 * last. */
Value argsort(Graph *g, Fold first, Value x, int axis, int64_t count);

/* ---- Indexing: indices are integers, and count from the end if negative; one out of range fails the run ---- */

/* y[..i..] = x[..indices[..i..]..]. The ranks are equal, and the other axes broadcast. */
Value gather(Graph *g, Value x, Value indices, int axis);

/* y[..i..] = the sum over k of weights[..j..] * x[..indices[..j..]..], where j = k * count + i. Here an index that is
 * negative or too large leaves its term out. Indices and weights have one shape, which broadcasts to x's other axes. */
Value resample(Graph *g, Value x, Value indices, Value weights, int axis, int64_t count);

/* A copy of x with each of `updates` folded, in order, into x[..indices[..i..]..]. `updates` has x's extents on the
 * other axes, and `indices` broadcasts to it. */
Value scatter(Graph *g, Fold fold, Value x, Value indices, Value updates, int axis);

/* ---- Products: of floats, or of integers, which give s32 (s64 if an operand is) ---- */

/* [...][M][K] times [...][K][N]; the leading axes broadcast. */
Value matmul(Graph *g, Value a, Value b);

/* With x[N][spatial...][C], w[taps...][C / groups][K] and y[N][spatial...][K]:
 *     CONV_FORWARD           a = x,  b = w  -> y      `extents` are y's spatial ones
 *     CONV_BACKWARD_DATA     a = dy, b = w  -> dx     `extents` are x's; this is also the transposed convolution
 *     CONV_BACKWARD_WEIGHTS  a = x,  b = dy -> dw     `extents` is not read
 * Taps in the padding multiply a zero, or the `fill` of bytes. */
Value convolve(Graph *g, const Conv *conv, Value a, Value b, const int64_t *extents);

/* The outputs that fit `extent` inputs followed by `pad_end` of padding; 0 if none does. */
int64_t output_extent(Graph *g, Taps taps, int64_t extent, int64_t pad_end);
