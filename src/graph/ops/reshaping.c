/* Ops that show the same elements in another shape or order. */
#include "graph/ops/compose.h"

static Value identity(Graph *g, const Call *call) {
    (void)g;
    return call->in[0];
}

static Value reshape_to(Graph *g, const Call *call) {
    Value x = call->in[0];
    Shape shape = to_shape(g->pool, static_ints(g, call, 1, "shape"));
    bool zero_copies = is_onnx(call) ? !attr_int(call, "allowzero") : attr_int(call, "special_zero");
    int deduced = -1;
    int64_t known = 1;
    for (int axis = 0; axis < shape.rank; axis++) {
        if (zero_copies && !shape.dim[axis]) {
            check_axis(g, x, axis);
            shape.dim[axis] = extent_of(x, axis);
        }
        REQUIRE(g, shape.dim[axis] >= (deduced < 0 ? -1 : 0),
                "the new shape may have one -1, and no other negative extent");
        if (shape.dim[axis] < 0)
            deduced = axis;
        else
            known = checked_mul(g->pool, known, shape.dim[axis]);
    }
    if (deduced >= 0 && known && volume(&x->shape) % known == 0) shape.dim[deduced] = volume(&x->shape) / known;
    REQUIRE(g, deduced < 0 || shape.dim[deduced] >= 0, "shape %s cannot be reshaped to %s", shape_of(g, x),
            shape_text(g->pool, &shape));
    return reshape(g, x, shape);
}

static Value to_matrix(Graph *g, const Call *call) {
    Value x = call->in[0];
    return as_matrices(g, x, 0, attr_int(call, "axis") == rank_of(x) ? rank_of(x) : attr_axis(call, "axis"));
}

static Value squeeze(Graph *g, const Call *call) {
    Value x = call->in[0];
    uint32_t listed = axis_mask(g->pool, static_ints(g, call, 1, "axes"), rank_of(x)), ones = 0;
    for (int axis = 0; axis < rank_of(x); axis++) ones |= (uint32_t)(extent_of(x, axis) == 1) << axis;
    REQUIRE(g, !(listed & ~ones), "a listed axis of shape %s does not have extent 1", shape_of(g, x));
    return drop_axes(g, x, listed ? listed : ones);
}

static Value unsqueeze(Graph *g, const Call *call) {
    Value x = call->in[0];
    Ints axes = static_ints(g, call, 1, "axes");
    Shape shape = x->shape;
    for (int i = 0; i < axes.count; i++) append_axis(g->pool, &shape, 1);
    uint32_t added = axis_mask(g->pool, axes, shape.rank);
    for (int axis = 0, own = 0; axis < shape.rank; axis++)
        shape.dim[axis] = added >> axis & 1 ? 1 : extent_of(x, own++);
    return reshape(g, x, shape);
}

static Value permute(Graph *g, const Call *call) {
    Value x = call->in[0];
    Shape order = to_shape(g->pool, attr_ints(call, is_onnx(call) ? "perm" : "order"));
    for (int i = 0; i < order.rank; i++) order.dim[i] = wrap_axis(g->pool, order.dim[i], rank_of(x));
    if (!order.rank)
        for (int axis = rank_of(x) - 1; axis >= 0; axis--) order.dim[order.rank++] = axis;
    return transpose(g, x, order);
}

static Value expand_to(Graph *g, const Call *call) {
    Shape shape = to_shape(g->pool, static_ints(g, call, 1, NULL));
    return broadcast(g, call->in[0], broadcast_shapes(g, &call->in[0]->shape, &shape));
}

static Value tile(Graph *g, const Call *call) {
    Shape repeats = to_shape(g->pool, static_ints(g, call, 1, NULL));
    require_rank(g, call->in[0], repeats.rank, "the tensor to tile");
    return repeat(g, call->in[0], &repeats, REPEAT_WHOLE);
}

/* ---- Blocks of pixels to channels and back, done channels-last ---- */

static int64_t block_size(Graph *g, const Call *call) {
    require_rank(g, call->in[0], 4, "x");
    int64_t size = attr_int(call, "blocksize");
    REQUIRE(g, size > 0 && size <= INT32_MAX, "the block size is %lld", (long long)size);
    return size;
}

static Value depth_to_space(Graph *g, const Call *call) {
    int64_t size = block_size(g, call);
    Value x = to_channels_last(g, call, call->in[0]);
    int64_t channels = last_extent(x) / (size * size);
    x = attr_is(call, "mode", "CRD") ? move_axis(g, regroup(g, x, 3, 4, SHAPE(channels, size, size)), 3, 5)
                                     : regroup(g, x, 3, 4, SHAPE(size, size, channels));
    return from_channels_last(g, call, merge_axes(g, merge_axes(g, move_axis(g, x, 3, 2), 3, 5), 1, 3));
}

static Value space_to_depth(Graph *g, const Call *call) {
    int64_t size = block_size(g, call);
    Value x = to_channels_last(g, call, call->in[0]);
    x = move_axis(g, regroup(g, x, 1, 3, SHAPE(extent_of(x, 1) / size, size, extent_of(x, 2) / size, size)), 2, 3);
    return from_channels_last(g, call, merge_axes(g, attr_is(call, "mode", "CRD") ? move_axis(g, x, 5, 3) : x, 3, 6));
}

#define BLOCKS ATTRS({"blocksize", INT, REQUIRED}, {"mode", ONE_OF("DCR|CRD")}), ANY_TYPE

const Op reshaping_ops[] = {
    {"Reorder", "Identity", identity, "x", .traits = ANY_TYPE},
    {"End", NULL, identity, "x", "", .traits = ANY_TYPE},
    {"StaticReshape", NULL, reshape_to, "x", ATTRS({"shape", INTS, REQUIRED}, {"special_zero", FLAG, REQUIRED}),
     ANY_TYPE},
    {NULL, "Reshape", reshape_to, "x shape!", ATTRS({"allowzero", FLAG}), ANY_TYPE},
    {NULL, "Flatten", to_matrix, "x", ATTRS({"axis", INT, 1}), ANY_TYPE},
    {NULL, "Squeeze", squeeze, "x axes!?", ATTRS({"axes", INTS}), ANY_TYPE},
    {NULL, "Unsqueeze", unsqueeze, "x axes!?", ATTRS({"axes", INTS}), ANY_TYPE},
    {"StaticTranspose", NULL, permute, "x", ATTRS({"order", INTS, REQUIRED}), ANY_TYPE},
    {NULL, "Transpose", permute, "x", ATTRS({"perm", INTS}), ANY_TYPE},
    {NULL, "Expand", expand_to, "x shape!", .traits = ANY_TYPE},
    {NULL, "Tile", tile, "x repeats!", .traits = ANY_TYPE},
    {NULL, "DepthToSpace", depth_to_space, "x", BLOCKS},
    {NULL, "SpaceToDepth", space_to_depth, "x", BLOCKS},
    {0},
};
