/* Steps in which an element of the result depends on many of an input. */
#include "graph/builders/checks.h"

static Value widened(Graph *g, Value x) { return is_float(x->dtype) ? cast(g, x, wide_float(x->dtype)) : x; }
static Dtype fold_dtype(Fold fold, const Node *x) { return fold == FOLD_ARGMAX ? SNUG_S64 : x->dtype; }

Value reduce(Graph *g, Fold fold, Value x, uint32_t axes) {
    REQUIRE(g, axes >> x->shape.rank == 0, "an axis to reduce lies outside shape %s", shape_of(g, x));
    if (is_int8(x->dtype) && volume(&x->shape))
        return cast(g, reduce(g, fold, cast(g, x, SNUG_S32), axes), fold_dtype(fold, x));
    x = widened(g, x);
    Shape shape = x->shape;
    for (int axis = 0; axis < shape.rank; axis++) {
        if (shape.dim[axis] == 1) axes &= ~(1U << axis);
        if (axes >> axis & 1) shape.dim[axis] = 1;
    }
    if (!axes) return fold == FOLD_ARGMAX ? broadcast(g, integer(g, SNUG_S64, 0), shape) : x;
    return add_node(g, (Node){PRIM_REDUCE, fold_dtype(fold, x), shape, CORE(x), .reduce = {fold, axes}});
}

Value norm(Graph *g, NormKind kind, Value x, float epsilon) {
    check_axis(g, x, x->shape.rank - 1);
    REQUIRE(g, is_float(x->dtype), "%s cannot be normalised", dtypes[x->dtype].name);
    x = widened(g, x);
    return add_node(g, (Node){PRIM_NORM, x->dtype, x->shape, CORE(x), .norm = {kind, epsilon}});
}

Value guarded_softmax(Graph *g, Value x, Guard guard) {
    Value y = norm(g, NORM_SOFTMAX, x, 0);
    y->norm.guard = guard;
    return y;
}

Value cumsum(Graph *g, Value x, int axis) {
    check_axis(g, x, axis);
    Value wide = widened(g, x);
    return cast(g, add_node(g, (Node){PRIM_CUMSUM, wide->dtype, x->shape, CORE(wide), .along = {axis, FOLD_SUM}}),
                x->dtype);
}

Value argsort(Graph *g, Fold first, Value x, int axis, int64_t count) {
    check_axis(g, x, axis);
    Shape shape = x->shape;
    shape.dim[axis] = count;
    x = is_int8(x->dtype) ? cast(g, x, SNUG_S32) : widened(g, x);
    return add_node(g, (Node){PRIM_ARGSORT, SNUG_S64, shape, CORE(x), .along = {axis, first}});
}

/* Solvers read s32 and s64. */
static Value checked_indices(Graph *g, const Node *x, Value indices, int axis) {
    check_axis(g, x, axis);
    REQUIRE(g, !is_float(indices->dtype), "indices are %s, not integers", dtypes[indices->dtype].name);
    REQUIRE(g, indices->shape.rank == x->shape.rank, "indices of shape %s do not suit shape %s", shape_of(g, indices),
            shape_of(g, x));
    return indices->dtype == SNUG_S32 ? indices : cast(g, indices, SNUG_S64);
}

Value gather(Graph *g, Value x, Value indices, int axis) {
    indices = checked_indices(g, x, indices, axis);
    Shape line = x->shape;
    line.dim[axis] = 1;
    Shape shape = broadcast_shapes(g, &line, &indices->shape);
    return add_node(g, (Node){PRIM_GATHER, x->dtype, shape, CORE(x, indices), .along = {axis}});
}

Value resample(Graph *g, Value x, Value indices, Value weights, int axis, int64_t count) {
    indices = checked_indices(g, x, indices, axis);
    x = widened(g, x);
    if (x->shape.dim[axis] <= INT32_MAX) indices = cast(g, indices, SNUG_S32);
    weights = broadcast(g, cast(g, weights, x->dtype), indices->shape);
    Shape shape = x->shape;
    shape.dim[axis] = count;
    for (int other = 0; other < shape.rank; other++)
        REQUIRE(g, other == axis || indices->shape.dim[other] == 1 || indices->shape.dim[other] == shape.dim[other],
                "positions of shape %s do not suit shape %s", shape_of(g, indices), shape_of(g, x));
    return add_node(g, (Node){PRIM_RESAMPLE, x->dtype, shape, CORE(x, indices, weights), .along = {axis}});
}

Value scatter(Graph *g, Fold fold, Value x, Value indices, Value updates, int axis) {
    indices = checked_indices(g, x, indices, axis);
    check_same_type(g, x, updates);
    Shape across = updates->shape;
    across.dim[axis] = x->shape.dim[axis];
    REQUIRE(g, same_shape(&across, &x->shape), "updates of shape %s do not suit shape %s", shape_of(g, updates),
            shape_of(g, x));
    indices = broadcast(g, indices, updates->shape);
    return add_node(g, (Node){PRIM_SCATTER, x->dtype, x->shape, CORE(x, indices, updates), .along = {axis, fold}});
}

/* Bounds every product that a solver forms from the taps. Returns how many inputs one output spans. */
static int64_t check_taps(Graph *g, Taps taps, int64_t outputs) {
    enum { HEADROOM = 1 << 12 };
    REQUIRE(g, taps.size > 0 && taps.stride > 0 && taps.dilation > 0, "kernel, strides and dilations must be positive");
    int64_t spanned = checked_add(g->pool, checked_mul(g->pool, taps.size - 1, taps.dilation), 1);
    int64_t reach = checked_mul(g->pool, checked_add(g->pool, outputs, 1), max64(taps.stride, taps.dilation));
    checked_mul(g->pool, checked_add(g->pool, reach, spanned), HEADROOM);
    checked_mul(g->pool, taps.pad, HEADROOM);
    return spanned;
}

int64_t output_extent(Graph *g, Taps taps, int64_t extent, int64_t pad_end) {
    int64_t spanned = check_taps(g, taps, 0), padded = checked_add(g->pool, extent + taps.pad, pad_end);
    return padded < spanned ? 0 : (padded - spanned) / taps.stride + 1;
}

static int spatial_rank(Graph *g, const Node *x) {
    int spatial = x->shape.rank - 2;
    if (spatial < 1 || spatial > MAX_SPATIAL)
        fail(g->pool, spatial < 1 ? SNUG_INVALID : SNUG_UNSUPPORTED, "shape %s does not have 1 to %d spatial axes",
             shape_of(g, x), MAX_SPATIAL);
    return spatial;
}

Value window(Graph *g, Fold fold, Value x, const Taps *taps, const int64_t *extents) {
    x = widened(g, x);
    Node node = {PRIM_WINDOW, fold_dtype(fold, x), x->shape, CORE(x), .window = {fold}};
    for (int i = 0; i < spatial_rank(g, x); i++) {
        check_taps(g, taps[i], extents[i]);
        node.window.taps[i] = taps[i];
        node.shape.dim[i + 1] = extents[i];
    }
    return add_node(g, node);
}

static Dtype product_dtype(Graph *g, const Node *a, const Node *b) {
    REQUIRE(g, is_float(a->dtype) == is_float(b->dtype) && wide_float(a->dtype) == wide_float(b->dtype),
            "%s and %s cannot be multiplied", dtypes[a->dtype].name, dtypes[b->dtype].name);
    if (is_float(a->dtype)) return wide_float(a->dtype);
    return a->dtype == SNUG_S64 || b->dtype == SNUG_S64 ? SNUG_S64 : SNUG_S32;
}

Value matmul(Graph *g, Value a, Value b) {
    REQUIRE(g, min64(a->shape.rank, b->shape.rank) >= 2 && last_extent(a) == b->shape.dim[b->shape.rank - 2],
            "shapes %s and %s cannot be multiplied", shape_of(g, a), shape_of(g, b));
    Shape rows = a->shape, columns = b->shape;
    rows.dim[rows.rank - 1] = columns.dim[columns.rank - 2] = 1;
    Shape shape = broadcast_shapes(g, &rows, &columns);
    Dtype dtype = product_dtype(g, a, b);
    a = with_rank(g, widened(g, a), shape.rank);
    b = with_rank(g, widened(g, b), shape.rank);
    return add_node(g, (Node){PRIM_MATMUL, dtype, shape, CORE(a, b)});
}

static Shape weight_gradient_shape(Graph *g, const Conv *conv, const Node *x, const Node *dy) {
    int spatial = spatial_rank(g, x);
    REQUIRE(g, x->shape.dim[0] == dy->shape.dim[0], "the batches differ: %lld and %lld", (long long)x->shape.dim[0],
            (long long)dy->shape.dim[0]);
    Shape shape = {.rank = spatial + 2};
    for (int i = 0; i < spatial; i++) shape.dim[i] = conv->taps[i].size;
    shape.dim[spatial] = last_extent(x) / conv->groups;
    shape.dim[spatial + 1] = last_extent(dy);
    return shape;
}

static Shape activation_shape(Graph *g, const Conv *conv, const Node *a, const Node *w, const int64_t *extents) {
    int spatial = spatial_rank(g, a);
    Shape shape = a->shape;
    for (int i = 0; i < spatial; i++) {
        REQUIRE(g, w->shape.dim[i] == conv->taps[i].size, "the weights have %lld taps where the kernel has %lld",
                (long long)w->shape.dim[i], (long long)conv->taps[i].size);
        shape.dim[i + 1] = extents[i];
    }
    bool forward = conv->direction == CONV_FORWARD;
    int64_t in = checked_mul(g->pool, w->shape.dim[spatial], conv->groups), out = last_extent(w);
    REQUIRE(g, last_extent(a) == (forward ? in : out), "the input has %lld channels, but the weights expect %lld",
            (long long)last_extent(a), (long long)(forward ? in : out));
    shape.dim[spatial + 1] = forward ? out : in;
    return shape;
}

Value convolve(Graph *g, const Conv *conv, Value a, Value b, const int64_t *extents) {
    REQUIRE(g, a->shape.rank == b->shape.rank, "the operands have ranks %d and %d", a->shape.rank, b->shape.rank);
    REQUIRE(g, conv->groups > 0 && last_extent(a) % conv->groups == 0 && last_extent(b) % conv->groups == 0,
            "%lld and %lld channels cannot form %lld groups", (long long)last_extent(a), (long long)last_extent(b),
            (long long)conv->groups);
    bool of_weights = conv->direction == CONV_BACKWARD_WEIGHTS;
    Shape shape = of_weights ? weight_gradient_shape(g, conv, a, b) : activation_shape(g, conv, a, b, extents);
    for (int axis = 1; axis < shape.rank - 1; axis++)
        check_taps(g, conv->taps[axis - 1], max64(a->shape.dim[axis], (of_weights ? b->shape : shape).dim[axis]));
    Dtype dtype = product_dtype(g, a, b);
    a = widened(g, a);
    b = widened(g, b);
    return add_node(g, (Node){PRIM_CONV, dtype, shape, CORE(a, b), .conv = *conv});
}
