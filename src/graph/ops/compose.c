#include "graph/ops/compose.h"

int wrap_axis(Pool *pool, int64_t axis, int rank) {
    if (axis < -rank || axis >= rank)
        fail(pool, SNUG_INVALID, "axis %lld is out of range for rank %d", (long long)axis, rank);
    return (int)(axis < 0 ? axis + rank : axis);
}

uint32_t axis_mask(Pool *pool, Ints axes, int rank) {
    uint32_t mask = 0;
    for (int i = 0; i < axes.count; i++) {
        int axis = wrap_axis(pool, axes.at[i], rank);
        if (mask >> axis & 1) fail(pool, SNUG_INVALID, "axis %d is listed twice", axis);
        mask |= 1U << axis;
    }
    return mask;
}

void append_axis(Pool *pool, Shape *shape, int64_t extent) {
    if (shape->rank == MAX_RANK) fail(pool, SNUG_UNSUPPORTED, "it needs more than %d axes", MAX_RANK);
    shape->dim[shape->rank++] = extent;
}

Shape listed_axes(Pool *pool, Ints axes, int rank) {
    if (!axis_mask(pool, axes, rank)) return identity_order(rank);
    Shape list = to_shape(pool, axes);
    for (int i = 0; i < list.rank; i++) list.dim[i] = wrap_axis(pool, list.dim[i], rank);
    return list;
}

Shape to_shape(Pool *pool, Ints ints) {
    Shape shape = {0};
    for (int i = 0; i < ints.count; i++) append_axis(pool, &shape, ints.at[i]);
    return shape;
}

int64_t extent_product(const Node *x, int from, int to) {
    Shape part = shape_from(to - from, x->shape.dim + from);
    return volume(&part);
}

Value regroup(Graph *g, Value x, int from, int to, Shape extents) {
    Shape shape = shape_from(from, x->shape.dim);
    for (int i = 0; i < extents.rank; i++) append_axis(g->pool, &shape, extents.dim[i]);
    for (int axis = to; axis < rank_of(x); axis++) append_axis(g->pool, &shape, extent_of(x, axis));
    return reshape(g, x, shape);
}

Value merge_axes(Graph *g, Value x, int from, int to) {
    return regroup(g, x, from, to, SHAPE(extent_product(x, from, to)));
}

Value flatten(Graph *g, Value x) { return merge_axes(g, x, 0, rank_of(x)); }

Value as_matrices(Graph *g, Value x, int rows_from, int columns_from) {
    return regroup(g, x, rows_from, rank_of(x),
                   SHAPE(extent_product(x, rows_from, columns_from), extent_product(x, columns_from, rank_of(x))));
}

Value drop_axes(Graph *g, Value x, uint32_t axes) {
    Shape shape = {0};
    for (int axis = 0; axis < rank_of(x); axis++)
        if (!(axes >> axis & 1)) append_axis(g->pool, &shape, extent_of(x, axis));
    return reshape(g, x, shape);
}

Value swap_last_axes(Graph *g, Value x) { return move_axis(g, x, rank_of(x) - 1, rank_of(x) - 2); }

Value reverse(Graph *g, Value x, int axis) { return slice(g, x, axis, extent_of(x, axis) - 1, extent_of(x, axis), -1); }

Value repeat(Graph *g, Value x, const Shape *counts, Repeat how) {
    Shape opened = {0}, spread = {0}, result = x->shape;
    for (int axis = 0; axis < rank_of(x); axis++) {
        int64_t count = counts->dim[axis], extent = extent_of(x, axis);
        result.dim[axis] = checked_mul(g->pool, extent, count);
        for (Repeat side = REPEAT_WHOLE; side <= REPEAT_EACH; side++) {
            if (side == how && count == 1) continue;
            append_axis(g->pool, &opened, side == how ? 1 : extent);
            append_axis(g->pool, &spread, side == how ? count : extent);
        }
    }
    return reshape(g, broadcast(g, reshape(g, x, opened), spread), result);
}

Shape list_shape(const Node *like, int axis, int64_t count) {
    Shape shape = {.rank = rank_of(like)};
    for (int i = 0; i < shape.rank; i++) shape.dim[i] = i == axis ? count : 1;
    return shape;
}

Value along(Graph *g, Value list, const Node *like, int axis) {
    int64_t count = volume(&list->shape);
    REQUIRE(g, count == 1 || count == extent_of(like, axis), "%lld values do not suit axis %d of shape %s",
            (long long)count, axis, shape_of(g, like));
    return reshape(g, list, list_shape(like, axis, count));
}

int channel_axis(Graph *g, const Call *call, const Node *x) {
    REQUIRE(g, rank_of(x) >= 2, "shape %s has no batch and channel axes", shape_of(g, x));
    return is_onnx(call) || attr_is(call, "data_format", "NCX") ? 1 : rank_of(x) - 1;
}

Value to_channels_last(Graph *g, const Call *call, Value x) {
    return move_axis(g, x, channel_axis(g, call, x), rank_of(x) - 1);
}

Value from_channels_last(Graph *g, const Call *call, Value x) {
    return move_axis(g, x, rank_of(x) - 1, channel_axis(g, call, x));
}

Value per_channel(Graph *g, const Call *call, Value list, const Node *x) {
    int axis = channel_axis(g, call, x);
    REQUIRE(g, volume(&list->shape) == extent_of(x, axis), "a parameter of shape %s does not suit %lld channels",
            shape_of(g, list), (long long)extent_of(x, axis));
    return along(g, list, x, axis);
}

void check_broadcasts_to(Graph *g, Value x, const Node *like) { broadcast(g, x, like->shape); }

void require_rank(Graph *g, const Node *x, int rank, const char *what) {
    REQUIRE(g, rank_of(x) == rank, "%s has shape %s, but must have rank %d", what, shape_of(g, x), rank);
}

void require_shape(Graph *g, const Node *x, Shape shape, const char *what) {
    REQUIRE(g, same_shape(&x->shape, &shape), "%s has shape %s, but must have %s", what, shape_of(g, x),
            shape_text(g->pool, &shape));
}

Value literal(Graph *g, const ModelTensor *t) {
    const snug_tensor *tensor = &t->tensor;
    Shape shape = shape_from(tensor->rank, tensor->shape), order = identity_order(shape.rank);
    if (tensor->strided) {
        Shape strides = shape_from(shape.rank, tensor->strides);
        order = storage_order(&shape, &strides);
        shape = permuted(&shape, &order);
        strides = permuted(&strides, &order);
        if (!is_dense(&shape, &strides))
            fail(g->pool, SNUG_UNSUPPORTED, "the strides of constant '%s' leave gaps or overlap", tensor->name);
    }
    Value x = constant(g, tensor->dtype, shape, t->data);
    x->name = pool_text(g->pool, tensor->name);
    return transpose(g, x, inverse_order(&order));
}

Value int_list(Graph *g, Ints ints) {
    return constant(g, SNUG_S64, SHAPE(ints.count), pool_copy(g->pool, ints.at, ints.count, sizeof *ints.at));
}

Value float_list(Graph *g, Floats floats) {
    return constant(g, SNUG_F32, SHAPE(floats.count), pool_copy(g->pool, floats.at, floats.count, sizeof *floats.at));
}

Value filled(Graph *g, Dtype dtype, Shape shape, double value) { return broadcast(g, scalar(g, dtype, value), shape); }

Value coordinates(Graph *g, Dtype dtype, const Node *like, int axis) {
    return along(g, iota(g, dtype, SHAPE(extent_of(like, axis)), 0), like, axis);
}

Value pad_axis(Graph *g, Value x, int axis, int64_t before, int64_t after, Value fill) {
    int64_t end = checked_add(g->pool, before, extent_of(x, axis)), total = checked_add(g->pool, end, after);
    REQUIRE(g, total >= 0, "the padding cuts more than axis %d of shape %s holds", axis, shape_of(g, x));
    Span kept = {clamp64(before, 0, total), clamp64(end, 0, total)};
    Shape head = x->shape, tail = x->shape;
    head.dim[axis] = kept.lo;
    tail.dim[axis] = total - kept.hi;
    x = slice(g, x, axis, length(kept) ? kept.lo - before : 0, length(kept), 1);
    return concat(g, (Value[]){broadcast(g, fill, head), x, broadcast(g, fill, tail)}, 3, axis);
}

Value clamp(Graph *g, Value x, double lo, double hi) {
    if (lo != -INFINITY) x = with_scalar(g, OP_MAX, x, lo);
    return hi != INFINITY ? with_scalar(g, OP_MIN, x, hi) : x;
}

Value raise_to(Graph *g, Value x, double exponent) {
    if (exponent == 1) return x;
    if (exponent == 2 || exponent == 3) return exponent == 2 ? square(g, x) : mul(g, square(g, x), x);
    return exponent == -1 ? reciprocal(g, x) : with_scalar(g, OP_POW, x, exponent);
}

/* Any f32 but 0 can be scaled beyond 1, which takes no comparison. */
Value sign(Graph *g, Value x) {
    if (x->dtype == SNUG_F32) return clamp(g, times(g, times(g, x, 0x1p100), 0x1p100), -1, 1);
    return where(g, above(g, x, 0), scalar_like(g, x, 1), where(g, below(g, x, 0), scalar_like(g, x, -1), x));
}

Value mean(Graph *g, Value x, uint32_t axes) {
    int64_t count = 1;
    for (int axis = 0; axis < rank_of(x); axis++) count *= axes >> axis & 1 ? extent_of(x, axis) : 1;
    Value sum = reduce(g, FOLD_SUM, x, axes);
    return is_float(x->dtype) ? times(g, sum, 1 / (double)count) : divide(g, sum, integer(g, x->dtype, count));
}

Value sum_to_shape(Graph *g, Value x, const Shape *shape) {
    uint32_t axes = 0;
    for (int axis = 0, own = shape->rank - rank_of(x); axis < rank_of(x); axis++, own++)
        if (own < 0 || shape->dim[own] == 1) axes |= 1U << axis;
    return reshape(g, reduce(g, FOLD_SUM, x, axes), *shape);
}
