/* Ops that read or write at positions that a tensor gives. */
#include "graph/ops/compose.h"
#include "graph/reference.h"

static Value as_indices(Graph *g, Value x) {
    REQUIRE(g, !is_float(x->dtype), "indices are %s, not integers", type_of(x));
    return cast(g, x, SNUG_S64);
}

/* One index that is known now picks a view. */
static Value gather_slices(Graph *g, const Call *call) {
    Value x = call->in[0], indices = call->in[1];
    int axis = attr_axis(call, "axis");
    const int64_t *index = volume(&indices->shape) == 1 ? evaluate(g, as_indices(g, indices)) : NULL;
    if (!index) return regroup(g, take(g, x, indices, axis), axis, axis + 1, indices->shape);
    int64_t extent = extent_of(x, axis);
    REQUIRE(g, *index >= -extent && *index < extent, "index %lld is out of range for axis %d of shape %s",
            (long long)*index, axis, shape_of(g, x));
    return regroup(g, slice(g, x, axis, *index < 0 ? *index + extent : *index, 1, 1), axis, axis + 1, indices->shape);
}

/* On the other axes, the indices may cover just the start of x. */
static Value covered_part(Graph *g, Value x, const Node *indices, int axis) {
    require_rank(g, indices, rank_of(x), "the tensor of indices");
    for (int other = 0; other < rank_of(x); other++)
        if (other != axis) x = slice(g, x, other, 0, extent_of(indices, other), 1);
    return x;
}

static Value gather_elements(Graph *g, const Call *call) {
    int axis = attr_axis(call, "axis");
    return gather(g, covered_part(g, call->in[0], call->in[1], axis), call->in[1], axis);
}

/* Coordinates in x, as s32 if its positions fit, since arithmetic on those is fused. Bad ones stay out of range. */
static Value as_coordinates(Graph *g, Value indices, const Node *x) {
    if (volume(&x->shape) >= INT32_MAX || !volume(&x->shape)) return as_indices(g, indices);
    if (indices->dtype == SNUG_S32) return indices;
    Value narrow = cast(g, clamp(g, flatten(g, as_indices(g, indices)), -INT32_MAX, INT32_MAX), SNUG_S32);
    return reshape(g, narrow, indices->shape);
}

/* Turns a coordinate for each axis from `from` up to `to` into a position in those axes as one. If any coordinate is
 * out of range, so is the position. */
static Value flat_positions(Graph *g, const Node *x, const Value *coordinates, int from, int to) {
    if (to - from == 1) return coordinates[from];
    Dtype dtype = from < to ? coordinates[from]->dtype : SNUG_S64;
    Value position = integer(g, dtype, 0), is_inside = scalar(g, SNUG_BOOLEAN, 1);
    for (int axis = from; axis < to; axis++) {
        Value extent = integer(g, dtype, extent_of(x, axis)), at = coordinates[axis];
        at = where(g, below(g, at, 0), add(g, at, extent), at);
        is_inside = both(g, is_inside, both(g, above(g, at, -1), less(g, at, extent)));
        position = add(g, mul(g, position, extent), at);
    }
    return keep_if(g, is_inside, position, (double)extent_product(x, from, to));
}

/* Indices [batch...][list...][depth] become positions [batch][list][1] in the `depth` axes of x after the batch. */
static Value listed_positions(Graph *g, const Node *x, Value indices, int batch_rank) {
    int last = rank_of(indices) - 1;
    int64_t depth = last_extent(indices);
    REQUIRE(g,
            batch_rank >= 0 && batch_rank <= last && depth <= rank_of(x) - batch_rank &&
                !memcmp(x->shape.dim, indices->shape.dim, batch_rank * sizeof(int64_t)),
            "indices of shape %s do not suit shape %s", shape_of(g, indices), shape_of(g, x));
    indices = merge_axes(g, merge_axes(g, indices, batch_rank, last), 0, batch_rank);
    if (depth > 1) indices = as_coordinates(g, indices, x);
    Value parts[MAX_RANK];
    Shape lists = shape_from(2, indices->shape.dim);
    for (int i = 0; i < depth; i++) parts[batch_rank + i] = reshape(g, slice(g, indices, 2, i, 1, 1), lists);
    Value positions = flat_positions(g, x, parts, batch_rank, batch_rank + (int)depth);
    return regroup(g, broadcast(g, positions, lists), 2, 2, SHAPE(1));
}

/* The shape of the slices that such indices pick, side by side. */
static Shape listed_shape(Graph *g, const Node *x, const Node *indices, int batch_rank) {
    Shape shape = shape_from(rank_of(indices) - 1, indices->shape.dim);
    for (int axis = batch_rank + (int)last_extent(indices); axis < rank_of(x); axis++)
        append_axis(g->pool, &shape, extent_of(x, axis));
    return shape;
}

static Value gather_listed(Graph *g, const Call *call) {
    Value x = call->in[0], indices = call->in[1];
    int batch_rank = (int)clamp64(attr_int(call, "batch_dims"), -1, MAX_RANK);
    Value positions = listed_positions(g, x, indices, batch_rank);
    Value slices = merge_axes(g, as_matrices(g, x, batch_rank, batch_rank + (int)last_extent(indices)), 0, batch_rank);
    return reshape(g, gather(g, slices, positions, 1), listed_shape(g, x, indices, batch_rank));
}

/* A mean includes the old element, and rounds an integer down. */
static Value scatter_as_asked(Graph *g, const Call *call, Value x, Value indices, Value updates, int axis) {
    if (!attr_is(call, "reduction", "mean")) {
        static const Fold folds[] = {FOLD_REPLACE, FOLD_SUM, FOLD_PRODUCT, FOLD_MAX, FOLD_MIN};
        return scatter(g, folds[attr_choice(call, "reduction")], x, indices, updates, axis);
    }
    check_same_type(g, x, updates);
    Dtype wide = is_float(x->dtype) ? wide_float(x->dtype) : SNUG_S64;
    Value sums = scatter(g, FOLD_SUM, cast(g, x, wide), indices, cast(g, updates, wide), axis);
    Value counts =
        scatter(g, FOLD_SUM, filled(g, wide, x->shape, 1), indices, filled(g, wide, updates->shape, 1), axis);
    if (!is_float(wide)) sums = where(g, below(g, sums, 0), add(g, sums, one_minus(g, counts)), sums);
    return cast(g, divide(g, sums, counts), x->dtype);
}

static Value scatter_listed(Graph *g, const Call *call) {
    Value x = call->in[0], indices = call->in[1], positions = listed_positions(g, x, indices, 0);
    require_shape(g, call->in[2], listed_shape(g, x, indices, 0), "the tensor of updates");
    Value slices = with_rank(g, as_matrices(g, x, 0, (int)last_extent(indices)), 3);
    Value updates = with_rank(g, as_matrices(g, call->in[2], 0, rank_of(indices) - 1), 3);
    return reshape(g, scatter_as_asked(g, call, slices, positions, updates, 1), x->shape);
}

static Value scatter_elements(Graph *g, const Call *call) {
    Value x = call->in[0], indices = call->in[1], updates = call->in[2], parts[MAX_RANK];
    int axis = attr_axis(call, "axis");
    require_shape(g, updates, indices->shape, "the tensor of updates");
    if (covered_part(g, x, indices, axis) == x) return scatter_as_asked(g, call, x, indices, updates, axis);
    for (int i = 0; i < rank_of(x); i++)
        parts[i] = as_coordinates(g, i == axis ? indices : coordinates(g, SNUG_S64, indices, i), x);
    Value positions = flatten(g, flat_positions(g, x, parts, 0, rank_of(x)));
    return reshape(g, scatter_as_asked(g, call, flatten(g, x), positions, flatten(g, updates), 0), x->shape);
}

static Value update_cache(Graph *g, const Call *call) {
    Value cache = call->in[0], update = call->in[1];
    int axis = attr_axis(call, "axis");
    require_rank(g, update, rank_of(cache), "the update");
    Value positions = coordinates(g, SNUG_S64, update, axis);
    if (call->in[2]) positions = add(g, positions, along(g, as_indices(g, call->in[2]), update, 0));
    if (attr_is(call, "mode", "circular"))
        positions = with_scalar(g, OP_REM, positions, (double)extent_of(cache, axis));
    return scatter(g, FOLD_REPLACE, cache, positions, update, axis);
}

static Value one_hot(Graph *g, const Call *call) {
    double depth = static_float(g, call, 1);
    REQUIRE(g, depth >= 0 && depth <= INT32_MAX, "the depth is %g", depth);
    int64_t classes = (int64_t)depth;
    int axis = wrap_axis(g->pool, attr_int(call, "axis"), rank_of(call->in[0]) + 1);
    Value index = cast(g, call->in[0], SNUG_S64), values = reshape(g, call->in[2], SHAPE(2));
    Value off = to_scalar(g, slice(g, values, 0, 0, 1, 1)), on = to_scalar(g, slice(g, values, 0, 1, 1, 1));
    /* A class that does not exist turns some other one off. */
    Value inside = clamp(g, index, call->op->opset >= 11 ? (double)-classes : 0, (double)classes - 1);
    Value marks = regroup(g, where(g, binary(g, OP_EQUAL, inside, index), on, off), axis, axis, SHAPE(1));
    Shape shape = marks->shape;
    shape.dim[axis] = classes;
    Value blank = broadcast(g, off, shape);
    return classes ? scatter(g, FOLD_REPLACE, blank, reshape(g, inside, marks->shape), marks, axis) : blank;
}

static Value reverse_sequences(Graph *g, const Call *call) {
    int batch_axis = attr_axis(call, "batch_axis"), time_axis = attr_axis(call, "time_axis");
    REQUIRE(g, batch_axis != time_axis, "the batch and time axes are the same");
    Value x = call->in[0], time = coordinates(g, SNUG_S64, x, time_axis),
          ends = along(g, as_indices(g, call->in[1]), x, batch_axis);
    return gather(g, x, where(g, less(g, time, ends), sub(g, plus(g, ends, -1), time), time), time_axis);
}

/* ---- Results whose shape follows from values, which therefore must be known ---- */

static Value positions_of_nonzeros(Graph *g, const Call *call, int input) {
    Floats values = static_floats(g, call, input, NULL);
    int64_t *positions = NEW(g->pool, int64_t, values.count), count = 0;
    for (int64_t i = 0; i < values.count; i++)
        if (values.at[i] != 0) positions[count++] = i;
    return constant(g, SNUG_S64, SHAPE(count), positions);
}

static Value nonzero(Graph *g, const Call *call) {
    Shape shape = call->in[0]->shape, strides = dense_strides(&shape);
    Value columns[] = {int_list(g, (Ints){shape.rank, strides.dim}), int_list(g, (Ints){shape.rank, shape.dim})};
    for (int i = 0; i < 2; i++) columns[i] = reshape(g, columns[i], SHAPE(shape.rank, 1));
    return binary(g, OP_REM, divide(g, positions_of_nonzeros(g, call, 0), columns[0]), columns[1]);
}

static Value compress(Graph *g, const Call *call) {
    Value kept = positions_of_nonzeros(g, call, 1);
    if (find_attr(call, "axis")) return take(g, call->in[0], kept, attr_axis(call, "axis"));
    return take(g, flatten(g, call->in[0]), kept, 0);
}

#define FIRST_AXIS ATTR("axis", INT, 0)
#define FOLDS ATTR("reduction", ONE_OF("none|add|mul|max|min|mean"))

const Op indexing_ops[] = {
    {NULL, "Gather", gather_slices, "x indices", ATTRS(FIRST_AXIS), ANY_TYPE},
    {NULL, "GatherElements", gather_elements, "x indices", ATTRS(FIRST_AXIS), ANY_TYPE},
    {NULL, "GatherND", gather_listed, "x indices", ATTRS({"batch_dims", INT, 0}), ANY_TYPE},
    {NULL, "Scatter", scatter_elements, "x indices updates", ATTRS(FIRST_AXIS), ANY_TYPE},
    {NULL, "ScatterElements", scatter_elements, "x indices updates", ATTRS(FIRST_AXIS, FOLDS), ANY_TYPE},
    {NULL, "ScatterND", scatter_listed, "x indices updates", ATTRS(FOLDS), ANY_TYPE},
    {NULL, "TensorScatter", update_cache, "cache update starts?",
     ATTRS({"axis", INT, -2}, {"mode", ONE_OF("linear|circular")}), ANY_TYPE},
    {NULL, "OneHot", one_hot, "indices depth! values", ATTRS({"axis", INT, -1}), ANY_TYPE},
    {NULL, "ReverseSequence", reverse_sequences, "x lengths", ATTRS({"batch_axis", INT, 1}, {"time_axis", INT, 0}),
     ANY_TYPE},
    {NULL, "NonZero", nonzero, "x!", .traits = ANY_TYPE | COUNTS_VALUES},
    {NULL, "Compress", compress, "x condition!", ATTRS({"axis", INT, NO_DEFAULT}), ANY_TYPE | COUNTS_VALUES},
    {0},
};
